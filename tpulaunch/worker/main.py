"""Grow the job's process tree.

Each step forks and returns only in the child. So every driver and rank ends by leaving `main`,
and gets the whole of Python's shutdown: atexit handlers, joined threads, flushed files.
"""

from __future__ import annotations

import atexit
import importlib
import importlib.util
import os
import sys

from tpulaunch.model import events
from tpulaunch.model.job import Device, Job
from tpulaunch.worker import fork_server, patches, preload, reaper, script, threads
from tpulaunch.worker.channel import Channel, read_all
from tpulaunch.worker.context import Context, install
from tpulaunch.worker.rank import attach_process, reporting


def main() -> int:
    job_fd, channel_fd, parent_pipe = map(int, sys.argv[1:])
    job = Job.decode(read_all(job_fd))
    os.close(job_fd)
    if job.payload is not None:
        os.set_inheritable(job.payload, False)
    channel = Channel.inherit(channel_fd)
    may_preload = reaper.serve(channel, parent_pipe, job.preload)

    install(context := Context(job, channel))
    atexit.register(lambda: channel.send(events.HandlersDone()))  # The first in is the last to run.
    script.prepare_interpreter(job)
    patches.install(job)
    if may_preload:
        preload.import_ahead(job, channel)

    request = fork_server.serve(context)
    if may_preload:
        preload.forget_shared_randomness()
    if request is None:
        return _drive(context.job)
    from tpulaunch.worker import pool

    return pool.carry_out(request)


def _drive(job: Job) -> int:
    attach_process(index=None)
    # A script may use its TPU code only where that is installed, so a laptop runs it plainly.
    is_plain = (
        job.device is Device.CPU and job.package and not importlib.util.find_spec(job.package)
    )
    with reporting() as ending:
        driver = "once" if is_plain else job.driver
        importlib.import_module(f"tpulaunch.worker.drivers.{driver}").drive(job)
    if job.replicates and not threads.this_rank():
        os._exit(ending.status)  # It ran none of the user's code, and torch is slow to unload.
    return ending.status
