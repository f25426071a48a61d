"""Runs on a host at the far end of one ssh session, and does what the client asks.

Every request can be repeated after a dropped connection. Values come on standard input, so none
appears in a command line.
"""

from __future__ import annotations

import os
import select
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpulaunch.errors import LaunchError
from tpulaunch.records.folders import runs_folder
from tpulaunch.remote import bundle, frames
from tpulaunch.remote.code_sync import SyncedFolder
from tpulaunch.remote.frames import Frame
from tpulaunch.remote.job_store import JobStore

_POLL = 0.03
_PATIENCE_AFTER_THE_JOB = 10.0


def main() -> None:
    agent = Agent()
    try:
        agent.reply("hello", address=[*os.environ.get("SSH_CONNECTION", "").split(), "", "", ""][2])
        patience = None
        while select.select([sys.stdin], [], [], patience)[0]:
            request = frames.read(sys.stdin.buffer)
            if request["kind"] == "follow":
                # sshd takes hours to notice a cut link. A client that is still there reconnects.
                patience = _PATIENCE_AFTER_THE_JOB
            try:
                agent.reply("done", **getattr(agent, f"on_{request['kind']}")(request) or {})
            except LaunchError as error:
                agent.reply("error", message=str(error))
            except (EOFError, BrokenPipeError):
                raise
            except OSError as error:
                agent.reply("error", message=f"{error.strerror}: {error.filename or ''}")
            except Exception as error:  # Else the client would reconnect for ever.
                agent.reply("error", message=f"tpulaunch's agent failed: {error!r}")
    except (EOFError, BrokenPipeError):
        pass
    os._exit(0)


def _folder(request: Frame) -> Path:
    """An absolute one stands as it is."""
    return Path.home() / "tpulaunch-jobs" / str(request["folder"])


class Agent:
    def __init__(self) -> None:
        self._launcher: subprocess.Popen[bytes] | None = None

    def reply(self, kind: str, data: bytes = b"", **fields: Any) -> None:
        frames.write(sys.stdout.buffer, kind, data, **fields)

    def on_compare(self, request: Frame) -> Frame:
        self._synced = SyncedFolder(_folder(request))
        return {"wanted": self._synced.compare(request["manifest"])}

    def on_upload(self, request: Frame) -> None:
        def blocks() -> Iterator[bytes]:
            while block := frames.read(sys.stdin.buffer)["data"]:
                yield block

        for name in request["names"]:
            self._synced.receive(name, blocks())
        self._synced.save()

    def on_prepare(self, request: Frame) -> Frame:
        if not request["setup"]:
            return {"python": sys.executable}
        from tpulaunch.remote.setup import Builder

        folder = _folder(request)
        builder = Builder(
            folder,
            Path.home() / ".cache/tpulaunch/environments" / folder.name,
            {**os.environ, **request["env"]},
            lambda step: self.reply("progress", step=step),
        )
        wishes = (request["setup"].get(name) for name in ("python", "requirements", "setup"))
        return {"python": builder.prepare(*wishes)}

    def on_start(self, request: Frame) -> None:
        job_store = JobStore(os.environ, request["job"])
        if (lock := job_store.claim()) is None:
            return
        python = request["python"]
        with (job_store.folder / "launcher.log").open("ab") as log:
            self._launcher = subprocess.Popen(
                bundle.command(python, "tpulaunch.remote.launcher"),
                cwd=_folder(request),
                env={
                    **os.environ,
                    "PATH": f"{os.path.dirname(python)}:{os.environ.get('PATH', '')}",
                },
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[lock],
                start_new_session=True,
            )
        os.close(lock)
        assert self._launcher.stdin
        frames.write(self._launcher.stdin, "job", job=request["job"], **request["spec"])

    def on_follow(self, request: Frame) -> Frame:
        """Send the output from a position, until the job ends unless `once` is set."""
        job_store, position = JobStore(os.environ, request["job"]), tuple(request["position"])
        while True:
            running = job_store.is_running()
            for frame, position in job_store.read_from(position):  # noqa: B020
                self.reply("output", frame["data"], stream=frame["kind"], position=position)
            if not running or request["once"]:
                return _status(job_store, running)
            # The client says nothing while it follows, so anything readable is the end of it.
            if select.select([sys.stdin], [], [], _POLL)[0]:
                raise EOFError

    def on_status(self, request: Frame) -> Frame:
        job_store = JobStore(os.environ, request["job"])
        return _status(job_store, job_store.is_running())

    def on_signal(self, request: Frame) -> None:
        JobStore(os.environ, request["job"]).post_signal(request["number"])

    def on_rank_logs(self, request: Frame) -> None:
        marker = JobStore(os.environ, request["job"]).folder / "record"
        if marker.exists():
            self._send_files(runs_folder(os.environ) / marker.read_text(), "attempt-*/rank-*.log")

    def on_fetch(self, request: Frame) -> Frame:
        path = _folder(request) / os.path.expanduser(request["path"])
        if path.is_dir():
            self._send_files(path, "**/*")
        elif path.is_file():
            self._send_file(path, "")
        return {"found": path.exists()}

    def _send_files(self, folder: Path, pattern: str) -> None:
        for path in sorted(folder.glob(pattern)):
            if path.is_file():
                self._send_file(path, str(path.relative_to(folder)))

    def _send_file(self, path: Path, name: str) -> None:
        with path.open("rb") as file:
            self.reply("file", name=name)
            while block := file.read(frames.BLOCK):
                self.reply("block", block)
            self.reply("block")


def _status(job_store: JobStore, running: bool) -> Frame:
    if running:
        return {"ending": None}
    last_words = ""
    if (log := job_store.folder / "launcher.log").exists():
        last_words = log.read_text(errors="replace")[-1500:]
    gone = {
        "state": "lost",
        "status": os.EX_UNAVAILABLE,
        "report": f"its launcher is gone. {last_words}".strip(),
    }
    return {"ending": job_store.ending() or gone}
