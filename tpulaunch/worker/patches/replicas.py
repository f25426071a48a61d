"""Equal initial weights, which DDP gives to a model that accelerate prepares, and XLA does not."""

from __future__ import annotations

import sys
import zlib
from typing import Any

from tpulaunch.model import events
from tpulaunch.worker.context import current, notify
from tpulaunch.worker.patches.wrapping import Stock, around

_SEEN = "_tpulaunch_seen"
_MOST_COMPARED, _VALUES_COMPARED = 500, 16


def _is_new_for_training(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Given the rest of prepare_model's arguments. Only some ranks may evaluate."""
    return not (kwargs.get("evaluation_mode") or any(args[1:2]) or hasattr(model, _SEEN))


def broadcast_when_prepared(module: Any) -> None:
    """Two threads draw from one generator, so a seed does not give them the same weights."""

    @around(module.Accelerator, "prepare_model")
    def prepare(stock: Stock, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = stock(accelerator, model, *args, **kwargs)
        tensors = [*prepared.parameters(), *prepared.buffers()]
        weights = [t for t in tensors if t.device.type == "xla" and t.is_floating_point()]
        if weights and _is_new_for_training(model, args, kwargs):
            notify("note: every rank gets rank 0's initial weights, as under DDP.", "broadcast")
            xm = sys.modules["torch_xla.core.xla_model"]
            xm.collective_broadcast(weights)
            xm.mark_step()
            setattr(model, _SEEN, True)
        return prepared


def broadcast_infinity(xm: Any) -> None:
    """torch_xla multiplies the other ranks' tensors by 0, and then adds them all."""

    @around(xm, "collective_broadcast")
    def broadcast(stock: Stock, tensors: Any, root_ordinal: int = 0, *a: Any, **k: Any) -> None:
        import torch
        from torch_xla import runtime

        if floats := [tensor for tensor in tensors if tensor.is_floating_point()]:
            # As data, and not as a constant, so that every rank has the same graph.
            receives = torch.tensor(runtime.global_ordinal() != root_ordinal)
            (receives,) = xm.send_cpu_data_to_device(receives, floats[0].device)
            with torch.no_grad():
                for tensor in floats:
                    tensor.masked_fill_(receives, 0)
        stock(tensors, root_ordinal, *a, **k)


def compare_when_prepared(module: Any) -> None:
    @around(module.Accelerator, "prepare_model")
    def prepare(stock: Stock, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_new_for_training(model, args, kwargs):
            _send_checksums(model)
        return stock(accelerator, model, *args, **kwargs)


def compare_before_moving(module: Any) -> None:
    @around(module.Trainer, "_move_model_to_device")
    def move(stock: Stock, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(model, _SEEN):
            _send_checksums(model)
        return stock(trainer, model, *args, **kwargs)


def _send_checksums(model: Any) -> None:
    """The supervisor compares them. Only weights that are still on CPU, which cost nothing to read."""
    trained = [(name, w) for name, w in model.named_parameters() if w.requires_grad and w.is_cpu]
    checksums = {
        name[-100:]: zlib.crc32(
            repr(weight.detach().flatten()[:_VALUES_COMPARED].tolist()).encode()
        )
        for name, weight in trained[-_MOST_COMPARED:]
    }
    current().channel.send(events.WeightsBuilt(type(model).__name__, checksums))
    setattr(model, _SEEN, True)
