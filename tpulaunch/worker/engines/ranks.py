"""Start a process for each rank, with the variables that torch.distributed reads."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from tpulaunch import network
from tpulaunch.job import Job
from tpulaunch.worker import pool
from tpulaunch.worker.context import current
from tpulaunch.worker.rank import running_rank


def start(job: Job, body: Callable[[int], None]) -> None:
    if job.all_ranks > 1:
        pod = job.pod
        os.environ.update(
            MASTER_ADDR=pod.leader if pod else "127.0.0.1",
            MASTER_PORT=str(pod.coordinator_port if pod else network.free_port()),
            WORLD_SIZE=str(job.all_ranks),
            LOCAL_WORLD_SIZE=str(job.processes),
        )
        # By itself gloo takes whatever the host's own name resolves to.
        address = network.own_address(pod) if pod else "127.0.0.1"
        if interface := address and network.interface_of(address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    pool.run_fresh([functools.partial(_run, body, index) for index in range(job.processes)])


def _run(body: Callable[[int], None], index: int) -> None:
    job = current().job
    rank = job.first_rank + index
    if job.all_ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(index))
    with running_rank(rank):
        body(rank)
