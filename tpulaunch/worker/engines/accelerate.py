"""The real `accelerate launch`, with this module as the training script that it asks for."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from tpulaunch.job import Job
from tpulaunch.worker import script, threads
from tpulaunch.worker.engines import ranks, xmp


def drive(job: Job) -> None:
    preloaded = "accelerate" in sys.modules
    from accelerate.commands import launch

    flags = ["--num_processes", str(job.ranks), "--num_machines", "1"]
    if job.accelerate_config:
        flags += ["--config_file", job.accelerate_config]
    elif not os.path.isfile(launch.default_config_file):
        flags += ["--mixed_precision", "no", "--dynamo_backend", "no"]  # Else it warns of each.
    flags += ["--main_training_function", main.__name__, "--module"]

    if job.device != "tpu":
        arguments = launch.launch_command_parser().parse_args([*flags, __name__])
        _run_without_xla(job, launch, arguments)
        return
    if not preloaded:
        launch.PrepareForLaunch = _without_importing_accelerate
    if job.runtime == "xrt":
        launch.PrepareForLaunch = lambda _: xmp.run_xrt_rank
        _fork_under_xrt()
    launch.launch_command(launch.launch_command_parser().parse_args(["--tpu", *flags, __name__]))


def main() -> None:
    state = threads.this_rank()
    assert state
    script.run(state.rank)


def _without_importing_accelerate(_: object) -> Any:
    """Unpickling accelerate's wrapper would import it before the script has set its variables."""
    os.environ["FORK_LAUNCHED"] = "1"
    return script.run


def _fork_under_xrt() -> None:
    import torch_xla.distributed.xla_multiprocessing as torch_xmp

    os.environ["FORK_LAUNCHED"] = "1"
    torch_xmp.spawn = functools.partial(torch_xmp.spawn, start_method="fork")


def _run_without_xla(job: Job, launch: Any, arguments: Any) -> None:
    """Take accelerate's variables for the config; by itself it starts CPU ranks only under MPI."""
    arguments = launch._validate_launch_command(arguments)[0]
    arguments.cpu = arguments.cpu or job.device == "simulated"
    threads_given = "OMP_NUM_THREADS" in os.environ
    os.environ.update(launch.prepare_simple_launcher_cmd_env(arguments)[1])
    if not threads_given:
        os.environ.pop("OMP_NUM_THREADS", None)  # A lone process should keep every core.
    ranks.start(job, script.run)
