"""Remedies for the parts of torch that refuse XLA tensors."""

from __future__ import annotations

import functools
from typing import Any

from tpulaunch.model import remedies
from tpulaunch.worker.context import notify
from tpulaunch.worker.patches.wrapping import Stock, around

_CHECKPOINT_OPTIONS = ("use_reentrant", "context_fn", "determinism_check", "debug", "early_stop")


def _on_xla(value: Any) -> bool:
    return getattr(value, "is_xla", False) is True


def unfuse_optimizers(optim: Any) -> None:
    """Wherever the weights are now: accelerate moves them later."""

    def begin(stock: Stock, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("fused"):
            notify(remedies.FUSED.notice)
            del kwargs["fused"]
        stock(*args, **kwargs)

    for optimizer in (optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad):
        around(optimizer, "__init__")(begin)


def bypass_inductor(torch: Any) -> None:
    """The model stays wrapped, so its `_orig_mod` and the names in its checkpoints are as ever."""

    @around(torch._TorchCompileInductorWrapper, "__call__")
    def compile_graph(stock: Stock, backend: Any, graph: Any, inputs: Any, **kwargs: Any) -> Any:
        if not any(map(_on_xla, inputs)):
            return stock(backend, graph, inputs, **kwargs)
        notify(remedies.COMPILE.notice)
        return graph.forward


def checkpoint_on_xla(module: Any) -> None:
    @around(module, "checkpoint")
    def checkpoint(stock: Stock, function: Any, *args: Any, **kwargs: Any) -> Any:
        import torch
        from torch.utils._pytree import tree_flatten

        own = {name: value for name, value in kwargs.items() if name not in _CHECKPOINT_OPTIONS}
        preserve = own.pop("preserve_rng_state", True)
        call = functools.partial(function, *args, **own)  # It absorbs a partial's arguments too.
        if not any(map(_on_xla, tree_flatten((call.args, call.keywords))[0])):
            return stock(function, *args, **kwargs)
        notify(remedies.CHECKPOINT.notice)
        return _checkpoint(call, preserve) if torch.is_grad_enabled() else call()


def _checkpoint(call: functools.partial[Any], preserve_rng_state: bool) -> Any:
    """torch_xla's function is reentrant. This gives it what the other kind allows.

    That is tensors by keyword, nested inputs and outputs, and inputs that need no gradient, as
    under LoRA, where it would leave the layer's own weights untrained.
    """
    import torch
    from torch.utils._pytree import tree_flatten, tree_unflatten
    from torch_xla.utils.checkpoint import checkpoint

    leaves, input_shape = tree_flatten((call.args, call.keywords))
    places = [place for place, leaf in enumerate(leaves) if _on_xla(leaf)]
    tensors, output_shapes = [leaves[place] for place in places], []

    function = _replaying_dropout(call.func) if preserve_rng_state else call.func

    def run(anchor: Any, *given: Any) -> tuple[Any, ...]:
        replaced = dict(zip(places, given, strict=True))
        inputs = [replaced.get(place, leaf) for place, leaf in enumerate(leaves)]
        args, kwargs = tree_unflatten(inputs, input_shape)
        outputs, shape = tree_flatten(function(*args, **kwargs))
        output_shapes.append(shape)
        return (anchor.clone(), *outputs)

    anchor = torch.zeros((), device=tensors[0].device, requires_grad=True)
    _, *outputs = checkpoint(run, anchor, *tensors, preserve_rng_state=preserve_rng_state)
    return tree_unflatten(outputs, output_shapes[0])


def _replaying_dropout(function: Stock) -> Stock:
    """torch_xla 2.1 restores only the CPU's generator, so the second run would draw other masks."""
    from torch_xla.core import xla_model as xm

    if hasattr(xm, "fork_rng"):
        return function
    seeds = []

    def replay(*args: Any, **kwargs: Any) -> Any:
        seeds.append(xm.get_rng_state())
        xm.set_rng_state(seeds[0])
        result = function(*args, **kwargs)
        if len(seeds) > 1:
            xm.set_rng_state(seeds[-1])
        return result

    return replay
