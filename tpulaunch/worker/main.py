"""Grow the job's process tree.

Each step forks and returns only in the child. So every driver and rank ends by leaving `main`,
and gets the whole of Python's shutdown: atexit handlers, joined threads, flushed files.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import pickle
import sys

from tpulaunch.job import Job
from tpulaunch.worker import keeper, nursery, patches, preload, script, threads
from tpulaunch.worker.channel import Channel, read_all
from tpulaunch.worker.context import Context, install
from tpulaunch.worker.rank import attach_process, reporting, running_rank


def main() -> int:
    job_fd, channel_fd, lifeline_fd = map(int, sys.argv[1:])
    job = Job.decode(read_all(job_fd))
    os.close(job_fd)
    if job.parcel is not None:
        os.set_inheritable(job.parcel, False)
    channel = Channel.inherit(channel_fd)
    may_preload = keeper.keep(channel, lifeline_fd, job.preload)

    orders = nursery.Orders()
    install(Context(job, channel, orders))
    script.prepare_interpreter(job)
    patches.install(job)
    if job.engine == "accelerate" and os.environ.get("USE_TORCH_XLA") == "0":
        # accelerate before 0.28 knows no such variable. None makes the import fail.
        sys.modules["torch_xla"] = None  # type: ignore[assignment]
    if may_preload:
        preload.import_ahead(job, channel)

    order = nursery.serve(orders, channel)
    if may_preload:
        preload.forget_shared_randomness()
    return _drive(job) if order is None else _carry_out(order)


def _drive(job: Job) -> int:
    attach_process(index=None)
    with reporting() as outcome:
        if job.pod and job.engine == "jax":
            script.run(job.first_rank)  # It becomes a rank once JAX has numbered the processes.
        elif job.driver_is_rank or _engine_is_missing(job):
            with running_rank(job.first_rank):
                script.run(job.first_rank)
        elif job.spawns_itself:
            script.run(0)
        else:
            importlib.import_module(f"tpulaunch.worker.engines.{job.engine}").drive(job)
    if job.replicates and not threads.this_rank():
        os._exit(outcome.status)  # It ran none of the user's code, and torch is slow to unload.
    return outcome.status


def _engine_is_missing(job: Job) -> bool:
    """A script may use its TPU code only where that is installed, so a laptop runs it plainly."""
    package = {"xmp": "torch_xla", "accelerate": "accelerate", "torchrun": "torch"}.get(job.engine)
    return bool(job.device == "cpu" and package and not importlib.util.find_spec(package))


def _carry_out(order: nursery.Order) -> int:
    attach_process(order.index)
    with reporting() as outcome:
        task = pickle.loads(order.read_task())
        order.write_result(pickle.dumps(task()))
    return outcome.status
