"""The real `accelerate launch`, with this module as the training script that it asks for."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from tpulaunch.model.job import Device, Job
from tpulaunch.worker import script, threads
from tpulaunch.worker.drivers import ranks, torchrun, xmp


def drive(job: Job) -> None:
    preloaded = "accelerate" in sys.modules
    from accelerate.commands import launch

    on_gpus = job.device is Device.GPU and job.all_ranks > 1
    flags = _gpu_flags(job) if on_gpus else _one_host_flags(job)
    if job.accelerate_config:
        flags += ["--config_file", job.accelerate_config]
    elif not os.path.isfile(launch.default_config_file):
        flags += ["--mixed_precision", "no", "--dynamo_backend", "no"]  # Else it warns of each.
    flags += job.accelerate_flags
    flags += ["--main_training_function", main.__name__, "--module", __name__]
    arguments = launch.launch_command_parser().parse_args(flags)

    if on_gpus:
        torchrun.supervise(job)  # accelerate hands GPU jobs to it.
    elif job.device is not Device.TPU:
        _run_without_xla(job, launch, arguments)
        return
    elif job.runtime == "xrt":
        launch.PrepareForLaunch = lambda _: xmp.run_xrt_rank
        _fork_under_xrt()
    elif not preloaded:
        launch.PrepareForLaunch = _without_importing_accelerate
    launch.launch_command(arguments)


def _one_host_flags(job: Job) -> list[str]:
    tpu = ["--tpu"] if job.device is Device.TPU else []
    return [*tpu, "--num_processes", str(job.ranks), "--num_machines", "1"]


def _gpu_flags(job: Job) -> list[str]:
    address, port = ranks.store_address(job)
    flags = {
        "num_processes": job.all_ranks,
        "num_machines": job.hosts,
        "machine_rank": job.host_index,
        "main_process_ip": address,
        "main_process_port": port,
        "gpu_ids": "all",
    }
    return [*(f"--{name}={value}" for name, value in flags.items()), *_parallelism(job)]


def _parallelism(job: Job) -> list[str]:
    """--multi_gpu would take the place of a config's FSDP or DeepSpeed."""
    from accelerate.commands.config import default_config_file, load_config_from_file

    if job.accelerate_config or os.path.isfile(default_config_file):
        kind = load_config_from_file(job.accelerate_config).distributed_type
        if kind in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
            return []
    return ["--multi_gpu"]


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
    arguments.cpu = arguments.cpu or job.device is Device.REHEARSAL or job.all_ranks > 1
    threads_given = "OMP_NUM_THREADS" in os.environ
    os.environ.update(launch.prepare_simple_launcher_cmd_env(arguments)[1])
    if not threads_given:
        os.environ.pop("OMP_NUM_THREADS", None)  # A lone process should keep every core.
    ranks.start(job, script.run)
