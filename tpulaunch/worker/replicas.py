"""Equal initial weights, which DDP gives to a model that accelerate prepares, and XLA does not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tpulaunch.worker.context import current


def _around_first_preparation(module: Any, wrap: Callable[[Any, Callable[[], Any]], Any]) -> None:
    prepare_model = module.Accelerator.prepare_model

    @functools.wraps(prepare_model)
    def prepare(accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        plainly = functools.partial(prepare_model, accelerator, model, *args, **kwargs)
        # Only some ranks may evaluate, and a collective needs them all.
        evaluating = kwargs.get("evaluation_mode") or any(args[1:2])
        if evaluating or getattr(model, "_tpulaunch_prepared", False):
            return plainly()
        return wrap(model, plainly)

    module.Accelerator.prepare_model = prepare


def broadcast_when_prepared(module: Any) -> None:
    """Two threads draw from one generator, so a seed does not give them the same weights."""

    def broadcast(model: Any, prepare: Callable[[], Any]) -> Any:
        import torch_xla.core.xla_model as xm

        prepared = prepare()
        tensors = [*prepared.parameters(), *prepared.buffers()]
        if weights := [t for t in tensors if t.device.type == "xla" and t.is_floating_point()]:
            xm.collective_broadcast(weights)
            xm.mark_step()
            model._tpulaunch_prepared = True
        return prepared

    _around_first_preparation(module, broadcast)


def compare_when_prepared(module: Any) -> None:
    """A rehearsal's DDP is about to hide any difference."""

    def compare(model: Any, prepare: Callable[[], Any]) -> Any:
        import torch
        import torch.distributed as dist

        weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        if weights and dist.is_initialized():
            own = {name: w.detach().sum(dtype=torch.float64).item() for name, w in weights.items()}
            everyone: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(everyone, own)
            unequal = [
                name for name in own if any(sums.get(name) != own[name] for sums in everyone)
            ]
            if unequal and dist.get_rank() == 0:
                text = (
                    f"warning: the ranks start from different weights ({unequal[0]}, for one). DDP "
                    "hides that here, but on a TPU each would train a different model. Call "
                    "accelerate.utils.set_seed(0), alike on every rank, before building it."
                )
                current().channel.send("notice", text=text)
            model._tpulaunch_prepared = True
        return prepare()

    _around_first_preparation(module, compare)
