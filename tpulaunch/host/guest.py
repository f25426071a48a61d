"""A Cloud TPU VM's exchange with Google: the job's status goes out, and notices come in."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Mapping

from tpulaunch.host import metadata

STATUS_KEY = "tpulaunch/status"
_POLL = 1.0  # A preemption leaves about 30 s.


class Guest:
    def __init__(self, environ: Mapping[str, str]) -> None:
        default = None if environ.get("TPU_SKIP_MDS_QUERY") else metadata.DEFAULT_SERVER
        self._server = metadata.server_address(environ) or default
        self.notice: str | None = None  # The first that `watch` has seen.

    def publish(self, status: str) -> None:
        """Google takes 10 of these a minute, and policy may forbid them. None is relied on."""
        import http.client

        with contextlib.suppress(OSError, ValueError, http.client.HTTPException):
            if self._server:
                connection = http.client.HTTPConnection(self._server, timeout=metadata.TIMEOUT)
                path = f"{metadata.INSTANCE}guest-attributes/{STATUS_KEY}"
                connection.request("PUT", path, status.encode(errors="replace"), metadata.HEADERS)
                connection.getresponse().close()

    def pending_notice(self) -> str | None:
        if not self._server:
            return None
        preempted, event = metadata.read_keys(self._server, ["preempted", "maintenance-event"])
        if preempted == "TRUE":
            return "preemption"
        return "maintenance" if event not in ("", "NONE") else None

    def watch(self, on_notice: Callable[[], None]) -> None:
        def poll() -> None:
            while not (notice := self.pending_notice()):
                time.sleep(_POLL)
            self.notice = notice
            on_notice()

        threading.Thread(target=poll, daemon=True).start()
