"""Messages between the job's processes and the supervisor: JSON datagrams that can carry files."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from collections.abc import Sequence
from typing import Any

LARGEST_MESSAGE = 128 << 10

Message = dict[str, Any]


class Channel:
    """One end of a socket pair. Datagrams arrive whole, so any number of processes can share it."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        for end in ends:
            end.setblocking(True)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * LARGEST_MESSAGE)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2 * LARGEST_MESSAGE)
        return cls(ends[0]), cls(ends[1])

    @classmethod
    def inherit(cls, fd: int) -> Channel:
        os.set_inheritable(fd, False)
        return cls(socket.socket(fileno=fd))

    def send(self, event: str, fds: Sequence[int] = (), **fields: Any) -> None:
        message = {"event": event, "pid": os.getpid(), "time": time.monotonic(), **fields}
        # With the other end gone, the keeper is about to end this process anyway.
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self.socket, [json.dumps(message).encode()], list(fds))

    def receive(self) -> tuple[Message, list[int]]:
        data, fds, _, _ = socket.recv_fds(self.socket, LARGEST_MESSAGE, 4)
        for fd in fds:
            os.set_inheritable(fd, False)
        return json.loads(data), fds


def memory_file(content: bytes = b"") -> int:
    """A file with no name. On Linux it needs no disk, which may be full."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("tpulaunch")
    else:
        import tempfile

        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    overwrite(fd, content)
    return fd


def overwrite(fd: int, content: bytes) -> None:
    with open(fd, "r+b", closefd=False) as file:
        file.seek(0)
        file.truncate()
        file.write(content)


def read_all(fd: int) -> bytes:
    with open(fd, "rb", closefd=False) as file:
        file.seek(0)
        return file.read()
