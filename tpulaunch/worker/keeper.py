"""The root of the job's process tree, which sees to it that nothing outlives the supervisor.

The lifeline is a pipe that only the supervisor can write to. However the supervisor ends, even by
SIGKILL, the pipe closes.
"""

from __future__ import annotations

import os
import signal
from typing import NoReturn

from tpulaunch.worker import processes
from tpulaunch.worker.channel import Channel

# How the nursery asks to be replaced by one that has imported nothing.
START_AFRESH = 75


def keep(channel: Channel, lifeline: int, preload: bool) -> bool:
    """Fork the nursery, and return in it alone: whether it may preload."""
    processes.adopt_orphans()
    # Under systemd or Kubernetes every process is signalled; the ranks still get their grace.
    for number in processes.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    children = processes.Children()
    while nursery := processes.fork_tied():
        code = _watch(nursery, children, channel, lifeline)
        if not (preload and code == START_AFRESH):
            channel.send("nursery-exited", code=code)
            _watch(None, children, channel, lifeline)
        preload = False
    children.forget()
    os.close(lifeline)
    return preload


def _watch(
    nursery: int | None, children: processes.Children, channel: Channel, lifeline: int
) -> int:
    """Report orphans as they end, until the nursery does."""
    while True:
        for pid, code in processes.reap():
            if pid == nursery:
                return code
            channel.send("exited", child=pid, code=code)
        if children.wait(lifeline):
            _end_everything()


def _end_everything() -> NoReturn:
    processes.kill_descendants()
    os.killpg(0, signal.SIGKILL)  # This process too. Without /proc it is the only sweep.
    os._exit(0)
