"""Remedies and corrections for accelerate."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Iterator
from typing import Any

from tpulaunch.model import events, remedies
from tpulaunch.worker.context import current, notify
from tpulaunch.worker.patches.wrapping import Stock, around


def remedy_settings(module: Any) -> None:
    @around(module.Accelerator, "__init__")
    def begin(stock: Stock, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(stock).bind(*args, **kwargs)
        if os.environ.get("ACCELERATE_MIXED_PRECISION", "").lower() == "fp16":
            notify(remedies.FP16.notice)
            os.environ["ACCELERATE_MIXED_PRECISION"] = "no"
        if str(given.arguments.get("mixed_precision")).lower() == "fp16":
            notify(remedies.FP16.notice)
            given.arguments["mixed_precision"] = "no"
        stock(*given.args, **given.kwargs)

    @around(module.TorchDynamoPlugin, "__post_init__")
    def choose_backend(stock: Stock, plugin: Any) -> None:
        backend = plugin.backend or os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no")
        if backend.lower() not in remedies.HARMLESS_BACKENDS:
            notify(remedies.COMPILE.notice)
            plugin.backend = "no"
        stock(plugin)


def search_batch_size_together(memory: Any) -> None:
    """The supervisor starts the job again with a smaller batch.

    A rank cannot try again by itself. A step that fails to compile takes the weights that it was
    to update with it, and the other ranks may already be waiting in its collectives.
    """

    @around(memory, "find_executable_batch_size")
    def find(
        stock: Stock, function: Any = None, starting_batch_size: int = 128, *a: Any, **k: Any
    ) -> Any:
        if function is None:  # It is being used as a decorator, and will come back here.
            return stock(None, starting_batch_size, *a, **k)
        context = current()
        size = min(starting_batch_size, context.job.largest_batch or starting_batch_size)
        search = stock(function, size, *a, **k)

        def announced_search(*args: Any, **kwargs: Any) -> Any:
            context.channel.send(events.BatchSizeTried(size))
            result = search(*args, **kwargs)
            context.channel.send(events.BatchSizeTried(0))
            return result

        return announced_search


class _LoaderPosition:
    """Stands for a loader in accelerate's GradientState."""

    end_of_dataloader = False

    def __init__(self, shard: Any) -> None:
        self._shard = shard

    @property
    def remainder(self) -> int:
        """Read at the last batch, by gather_for_metrics."""
        if self._shard.remainder > 0:
            notify(
                "note: the rows that were repeated to fill the last batch are left out of metrics "
                "and predictions. On XLA, accelerate would keep them."
            )
        return int(self._shard.remainder)


class _Unheard:
    """A GradientState that takes no notice of a loader."""

    def _add_dataloader(self, _: object) -> None:
        pass

    _remove_dataloader = _add_dataloader


def follow_loader(data_loader: Any) -> None:
    """torch_xla reads a loader ahead, in a thread, so it has ended before its last batch is used."""

    def follow(batches: Iterator[Any], shard: Any, length: int) -> Iterator[Any]:
        state, position = data_loader.GradientState(), _LoaderPosition(shard)
        state._add_dataloader(position)
        try:
            for number, batch in enumerate(batches, 1):
                position.end_of_dataloader = number == length
                yield batch
        finally:
            if position in state.dataloader_references:  # Trainer may have reset the state.
                state._remove_dataloader(position)

    @around(data_loader.MpDeviceLoaderWrapper, "__iter__")
    def iterate(stock: Stock, wrapper: Any) -> Any:
        shard = wrapper._loader
        # Without a length, accelerate does not know which rows it repeated either.
        if not isinstance(shard, data_loader.DataLoaderShard) or not (length := _length(shard)):
            return stock(wrapper)
        shard.gradient_state = _Unheard()
        return follow(stock(wrapper), shard, length)


def _length(loader: Any) -> int:
    try:
        return len(loader)
    except (TypeError, AttributeError):
        return 0


def expose_dataset(data_loader: Any) -> None:
    """Scripts count rows with it."""
    if not hasattr(data_loader.MpDeviceLoaderWrapper, "dataset"):
        data_loader.MpDeviceLoaderWrapper.dataset = property(lambda own: own._loader.dataset)


def pass_on_bf16(state: Any) -> None:
    """A script that imports these after `Accelerator()` would have them see the variable."""

    @around(state.AcceleratorState, "__init__")
    def begin(stock: Stock, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        modeling = sys.modules.get("transformers.modeling_utils")
        for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"):
            if hasattr(modeling, name):
                setattr(modeling, name, os.environ.get(name, "0").upper())


def join_cpu_ranks(state: Any) -> None:
    """A bare PartialState() ignores ACCELERATE_USE_CPU, and each rank would take itself for all."""

    @around(state.PartialState, "__init__")
    def begin(stock: Stock, partial_state: Any, cpu: bool = True, **kwargs: Any) -> None:
        stock(partial_state, True, **kwargs)
