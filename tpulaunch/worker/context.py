"""The one job that this process belongs to.

It is a global because the engines call back into the worker through pickled function names.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tpulaunch.job import Job
from tpulaunch.worker.channel import Channel
from tpulaunch.worker.nursery import Orders


@dataclass
class Context:
    job: Job
    channel: Channel
    orders: Orders
    index: int | None = None  # This process's local index; None in the driver.
    failed_with: int = 0  # The status of the first failure that this process reported.


_installed: list[Context] = []


def install(context: Context) -> None:
    _installed.append(context)


def current() -> Context:
    return _installed[0]


@functools.cache
def notify(text: str, topic: str = "") -> None:
    """Tell the user. The supervisor says each text, or each topic, once for the whole job."""
    current().channel.send("notice", text=text, topic=topic)


def inside_job() -> bool:
    return bool(_installed)
