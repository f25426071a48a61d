"""The real torchrun, under supervision.

Its agent still meets the other hosts and derives each rank's variables. Only the step that starts
processes is replaced, so that they come preloaded and their first failure is seen at once.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tpulaunch.model.job import Device, Job
from tpulaunch.worker import pool, script
from tpulaunch.worker.context import current, notify
from tpulaunch.worker.drivers import ranks
from tpulaunch.worker.rank import running_rank


def drive(job: Job) -> None:
    from torch.distributed import run

    supervise(job)
    address, port = ranks.store_address(job)
    flags = {
        "nnodes": job.hosts,
        "node_rank": job.host_index,
        "nproc_per_node": job.processes,
        "master_addr": address,
        "master_port": port,
    }
    never_run = ["--no_python", "true"]
    run.run(run.parse_args([*(f"--{name}={value}" for name, value in flags.items()), *never_run]))


def supervise(job: Job) -> None:
    from torch.distributed.elastic.agent.server import local_elastic_agent

    local_elastic_agent.start_processes = _run_processes
    if job.device is Device.GPU:
        import torch

        if (usable := torch.cuda.device_count()) < job.processes:
            notify(
                f"warning: torch can use {usable} of the {job.processes} GPUs. Check nvidia-smi."
            )


@dataclass
class _Finished:
    """What the agent asks of the processes that it believes it has started."""

    count: int

    def pids(self) -> dict[int, int]:
        return dict(enumerate(range(self.count)))

    def wait(self, *_: object) -> Any:
        from torch.distributed.elastic.multiprocessing.api import RunProcsResult

        return RunProcsResult(return_values=dict.fromkeys(range(self.count)))

    def close(self, *_: object, **__: object) -> None:
        pass


def _run_processes(envs: Mapping[int, dict[str, str]], **_: object) -> _Finished:
    pool.run_fresh([functools.partial(_run, envs[index]) for index in sorted(envs)])
    return _Finished(len(envs))


def _run(variables: dict[str, str]) -> None:
    os.environ.update(variables)
    rank = int(variables["RANK"])
    with running_rank(rank):
        if current().job.rehearses_xla:
            from tpulaunch.worker.rehearsal import identity

            identity.assume(rank, variables["MASTER_ADDR"], int(variables["MASTER_PORT"]))
        script.run(rank)
