"""Pickle values so that they can be opened in a process with no device, in either direction."""

from __future__ import annotations

import copy
import sys
from typing import Any

import cloudpickle


def _same(value: Any) -> Any:
    return value


class DeviceFreePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Unpickling a device's tensor would open that device, so each travels as a CPU copy."""

    def reducer_override(self, value: Any) -> Any:
        if torch := sys.modules.get("torch"):
            if isinstance(value, torch.Tensor) and value.device.type not in ("cpu", "meta"):
                moved = value.detach().cpu()
                if isinstance(value, torch.nn.Parameter):
                    moved = torch.nn.Parameter(moved, value.requires_grad)
                return _same, (moved,)
            # A rehearsal wraps the model, where a TPU would not.
            if type(value) is torch.nn.parallel.DistributedDataParallel:
                return _same, (value.module,)
        return super().reducer_override(value)


class ResultPickler(DeviceFreePickler):
    """Refers to the caller's own classes and functions by number, so that they stay its own."""

    def __init__(self, file: Any, definitions: list[Any]) -> None:
        super().__init__(file)
        self._numbers = {id(each): number for number, each in enumerate(definitions)}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._numbers:
            return callers_own, (self._numbers[id(value)],)
        if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
            is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            return copy.copy, (jax.device_get(jax.random.key_data(value) if is_key else value),)
        return super().reducer_override(value)


def callers_own(number: int) -> Any:
    """The caller's unpickler puts its own lookup in place of this."""
    raise RuntimeError("A result can be opened only by the process that launched the job.")
