"""A fork server. It holds the preloaded libraries and never runs a line of the user's code."""

from __future__ import annotations

import contextlib
import os
import signal
from dataclasses import dataclass

from tpulaunch.worker import processes
from tpulaunch.worker.channel import Channel, memory_file, overwrite, read_all


@dataclass(frozen=True)
class Order:
    """A request for one process. Its file holds the task going in and the result coming out."""

    index: int
    file: int

    def read_task(self) -> bytes:
        task = read_all(self.file)
        overwrite(self.file, b"")
        return task

    def write_result(self, result: bytes) -> None:
        overwrite(self.file, result)


@dataclass(frozen=True)
class Receipt:
    file: int
    status_pipe: int

    def wait(self) -> bytes | None:
        """The process's result once it has ended, or None if it failed."""
        succeeded = os.read(self.status_pipe, 16) == b"0"
        result = read_all(self.file)
        os.close(self.status_pipe)
        os.close(self.file)
        return result if succeeded else None


class Orders:
    def __init__(self) -> None:
        self.counter, self._customer = Channel.pair()

    def place(self, index: int, task: bytes) -> Receipt:
        file, (status_pipe, status_writer) = memory_file(task), os.pipe()
        self._customer.send("fork", [file, status_writer], index=index)
        os.close(status_writer)
        return Receipt(file, status_pipe)


def serve(orders: Orders, channel: Channel) -> Order | None:
    """Fork the driver, then a process for each order. Returns only in those: None in the driver."""
    children = processes.Children()
    status_pipes: dict[int, int] = {}

    def fork(status_pipe: int | None) -> bool:
        pid = processes.fork_tied()
        if status_pipe is not None:
            status_pipes[pid] = status_pipe
        if pid == 0:
            children.forget()
            for fd in status_pipes.values():
                os.close(fd)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            # A script that checkpoints on SIGTERM should do so when its terminal closes, too.
            signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
            channel.send("forked", driver=status_pipe is None)
        return pid == 0

    if fork(None):
        return None
    while True:
        for pid, code in processes.reap():
            channel.send("exited", child=pid, code=code)
            if (pipe := status_pipes.pop(pid, None)) is not None:
                with contextlib.suppress(BrokenPipeError):
                    os.write(pipe, str(code).encode())
                os.close(pipe)
        if children.wait(orders.counter.socket.fileno()):
            message, (file, status_pipe) = orders.counter.receive()
            if fork(status_pipe):
                return Order(message["index"], file)
            os.close(file)
