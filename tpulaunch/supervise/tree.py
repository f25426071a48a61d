"""Start the worker's process tree, listen to it, and let go of it."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping

from tpulaunch import boot
from tpulaunch.errors import LaunchError
from tpulaunch.job import Job
from tpulaunch.worker.channel import Channel, Message, memory_file

Inbox = queue.SimpleQueue[Message]


class Tree:
    """Its messages arrive in `inbox`, with the files that they carried under `fds`."""

    def __init__(
        self, job: Job, environ: Mapping[str, str], inbox: Inbox, interactive: bool
    ) -> None:
        self._inbox = inbox
        self._channel, self._their_end = Channel.pair()
        lifeline, self._lifeline = os.pipe()
        pipes = [os.pipe() for _ in range(1 if job.merge_streams else 2)]
        self.streams = [reader for reader, _ in pipes]
        job_file = memory_file(job.encode())
        passed = (job_file, self._their_end.socket.fileno(), lifeline)
        try:
            self._keeper = subprocess.Popen(
                [sys.executable, boot.__file__, "tpulaunch.worker.main", *map(str, passed)],
                env=environ,
                stdin=None if interactive else subprocess.DEVNULL,
                stdout=pipes[0][1],
                stderr=pipes[-1][1],
                pass_fds=[*passed, *filter(None, [job.parcel])],
                start_new_session=True,  # A terminal's Ctrl-C must reach the ranks only once.
            )
        except OSError as error:
            raise LaunchError(f"Cannot start {sys.executable}: {error.strerror}.") from None
        finally:
            for fd in (job_file, lifeline, *(writer for _, writer in pipes)):
                os.close(fd)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        while True:
            message, fds = self._channel.receive()
            if message["event"] == "closed":
                return
            self._inbox.put({**message, "fds": fds})

    def exit_code(self) -> int | None:
        return self._keeper.poll()

    def end(self) -> None:
        """Kill whatever is left, and return once it has gone."""
        if self._keeper.returncode is not None:  # Someone killed the keeper, so do its work.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._keeper.pid, signal.SIGKILL)
        # A byte as well as the close: a fork of a notebook kernel may hold this end open.
        with contextlib.suppress(BrokenPipeError):
            os.write(self._lifeline, b".")
        os.close(self._lifeline)
        self._keeper.wait()
        self._their_end.send("closed")
        self._listener.join()
        self._their_end.socket.close()
        self._channel.socket.close()
