"""Wait on the cloud, saying for what and how long, and giving way to Ctrl-C."""

from __future__ import annotations

import time
from collections.abc import Callable

from tpulaunch.supervise.stopping import StopRequests

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_REPEAT_AFTER = 60.0


class Stopped(Exception):
    """The user asked, by a signal or by `tpulaunch stop`."""


def clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


class Wait:
    def __init__(
        self, stop: StopRequests, say: Callable[[str], None], outlasts_stop: bool = False
    ) -> None:
        """A clean-up outlasts the stop that caused it, until a second Ctrl-C."""
        self._stop, self._say, self._outlasts_stop = stop, say, outlasts_stop
        self._began = self._said_at = time.monotonic()
        self._said = ""

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def show(self, state: str) -> None:
        if state != self._said or time.monotonic() - self._said_at > _REPEAT_AFTER:
            self._said, self._said_at = state, time.monotonic()
            self._say(f"{state} [{clock(self.elapsed)}]")

    def pause(self, seconds: float | None = None) -> None:
        """By default for longer, the longer the wait has been."""
        if seconds is None:
            seconds = min(max(_SHORTEST_PAUSE, self.elapsed / 5), _LONGEST_PAUSE)
        deadline = time.monotonic() + seconds
        while True:
            self._stop.poll()
            if self._stop.insisted if self._outlasts_stop else self._stop.signal:
                raise Stopped
            if time.monotonic() >= deadline:
                return
            time.sleep(0.02)
