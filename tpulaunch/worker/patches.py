"""Every change that tpulaunch makes to a framework's behaviour is listed here."""

from __future__ import annotations

import functools
import os
import sys
import threading
from typing import Any

from tpulaunch.job import Job
from tpulaunch.worker import environ, replicas
from tpulaunch.worker.hooks import after_import


def install(job: Job) -> None:
    for name in ("torch_xla._internal.pjrt", "torch_xla.experimental.pjrt"):
        after_import(name, _supervise_spawn)
    after_import("jax", _coordinate_jax)
    if job.pod and job.device == "tpu":
        after_import("torch_xla._internal.tpu", _keep_worker_id)
    if job.rehearses_xla:
        after_import("torch_xla.core.xla_model", _rehearse_collectives)
    if job.debug:
        after_import("torch_xla.core.xla_model", _never_replicate)
    if job.compare_weights:
        after_import("accelerate.accelerator", replicas.compare_when_prepared)
    if job.broadcast_weights:
        after_import("accelerate.accelerator", replicas.broadcast_when_prepared)
    if job.threads > 1:
        environ.serialise()
        after_import("transformers.modeling_utils", _load_models_one_at_a_time)
        for name in ("accelerate.utils.environment", "accelerate.utils.other"):
            after_import(name, _clear_environment_for_one_thread)
    if job.on_xla:
        after_import("transformers.modeling_utils", _use_no_hub_kernels)
    if job.engine == "accelerate" and job.device in ("simulated", "cpu") and job.all_ranks > 1:
        after_import("accelerate.state", _join_cpu_ranks)
    if job.unfuse_optimizer:
        after_import("transformers.training_args", _unfuse_optimizer)
    if job.engine == "accelerate" and os.environ.get("USE_TORCH_XLA") == "0":
        # accelerate before 0.28 knows no such variable. None makes the import fail.
        sys.modules["torch_xla"] = None  # type: ignore[assignment]


def _supervise_spawn(pjrt: Any) -> None:
    from tpulaunch.worker.engines import xmp

    if hasattr(pjrt, "_run_thread_per_device"):  # From 2.1 on, the older module is only an alias.
        xmp.supervise(pjrt)


def _coordinate_jax(jax: Any) -> None:
    from tpulaunch.worker import coordination

    coordination.take_over(jax)


def _keep_worker_id(tpu: Any) -> None:
    """Once a process has its task id, torch_xla would take that for its host's number."""
    read_variables = tpu.build_tpu_env_from_vars
    tpu.build_tpu_env_from_vars = lambda: {
        **read_variables(),
        "WORKER_ID": os.environ["TPU_WORKER_ID"],
    }


def _rehearse_collectives(xm: Any) -> None:
    from tpulaunch.worker.rehearsal import collectives

    collectives.install(xm)


def _never_replicate(xm: Any) -> None:
    """A v2 or v3 chip has a second core, which every collective would wait for."""
    set_replication = xm.set_replication
    xm.set_replication = lambda device, devices: set_replication(device, [])


def _load_models_one_at_a_time(module: Any) -> None:
    """from_pretrained swaps torch's initialisers for the whole process while it runs."""
    load, lock = module.PreTrainedModel.from_pretrained.__func__, threading.RLock()

    @functools.wraps(load)
    def load_alone(cls: type, *args: Any, **kwargs: Any) -> Any:
        with lock:
            return load(cls, *args, **kwargs)

    module.PreTrainedModel.from_pretrained = classmethod(load_alone)


def _clear_environment_for_one_thread(module: Any) -> None:
    """accelerate empties os.environ to learn a plugin's defaults, under the other rank's feet."""
    if hasattr(module, "clear_environment"):
        module.clear_environment = environ.hider()


def _use_no_hub_kernels(module: Any) -> None:
    """from_pretrained turns them on, and `train()` then fails, because none is made for XLA.

    USE_HUB_KERNELS=NO would not help a model that a notebook has loaded already.
    """
    if hasattr(module.PreTrainedModel, "kernels_mode"):
        module.PreTrainedModel.set_use_kernels = lambda *_, **__: None


def _join_cpu_ranks(module: Any) -> None:
    """A bare PartialState() ignores ACCELERATE_USE_CPU, and each rank would take itself for all."""
    begin = module.PartialState.__init__

    @functools.wraps(begin)
    def begin_on_cpu(state: Any, cpu: bool = True, **kwargs: Any) -> None:
        begin(state, True, **kwargs)

    module.PartialState.__init__ = begin_on_cpu


def _unfuse_optimizer(module: Any) -> None:
    finish = module.TrainingArguments.__post_init__

    @functools.wraps(finish)
    def unfuse_then_finish(arguments: Any) -> None:
        if arguments.optim == "adamw_torch_fused":
            arguments.optim = "adamw_torch"
        finish(arguments)

    module.TrainingArguments.__post_init__ = unfuse_then_finish
