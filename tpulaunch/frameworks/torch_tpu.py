"""TorchTPU, PyTorch's own backend."""

from __future__ import annotations

from tpulaunch.errors import LaunchError
from tpulaunch.frameworks.base import Framework
from tpulaunch.frameworks.torch_xla import USES_XLA_BACKEND
from tpulaunch.host import Host
from tpulaunch.host.variables import parse_addresses
from tpulaunch.model.environment import Environment
from tpulaunch.model.hardware import BASE_PORT, CHIP_BOUNDS, Share, format_bounds, parse_bounds
from tpulaunch.script import Script
from tpulaunch.script.usage import Use

_TOPOLOGY, _ADDRESSES = "TORCH_TPU_TOPOLOGY", "TORCH_TPU_SLICEBUILDER_ADDRESSES"
_NAMES = r"torch(_|\.)tpu(\..+)?|'(.*:)?tpu_dist'"


def use_of_torch_tpu(script: Script, host: Host) -> Use | None:
    """It loads itself, and may show only as a device's name. Of two backends, the installed wins."""
    find, installed = script.usage.find, "torch_tpu" in host.frameworks
    if not installed and find(USES_XLA_BACKEND):
        return None
    named = find(_NAMES) or script.usage.find_import(_NAMES)
    return named or (find(r"'tpu(:\d)?'") if installed and find(r"torch\..+") else None)


class _TorchTpu(Framework):
    uses_tpu = reads_metadata_strictly = True
    survives_fork = False  # It loads with torch, and is not known to.
    per_device_engine = "torchrun"

    def on_tpu(self, env: Environment, host: Host, share: Share, per_device: bool) -> None:
        if host.generation in ("v2", "v3"):
            raise LaunchError(
                f"TorchTPU needs a v4 or later, and this is a {host.generation}. Use torch_xla."
            )
        if share.ids != tuple(range(len(share.ids))):
            raise LaunchError(
                "TorchTPU gives each process the chip of its local rank, so part of a host must start "
                "at chip 0. Free those chips, or use another host."
            )
        if per_device:
            _describe_slice(env, host, share)

    def suits_gpus(self, env: Environment, host: Host) -> bool:
        return False

    def rehearse(
        self, env: Environment, host: Host, devices: int, per_device: bool, reason: str
    ) -> None:
        raise LaunchError(
            "TorchTPU has no CPU device, so --simulate cannot rehearse it. Drop that."
        )


TORCH_TPU = _TorchTpu()


def _describe_slice(env: Environment, host: Host, share: Share) -> None:
    """Its own helper asks no metadata, and so cannot find a pod's hosts. Values that fit are kept."""
    whole = not (share.alone or share.partial)
    names = host.slice.hostnames if whole else ("localhost",)
    grid = CHIP_BOUNDS[len(share.ids)] if share.partial else host.slice.chip_bounds
    grid = host.slice.topology if whole else grid
    if not grid or not host.bus.generation:
        raise LaunchError("Nothing says what shape this slice has. Set TPU_TOPOLOGY, as in 4x4.")
    if parse_bounds(env.get(_TOPOLOGY)) != grid:
        chiplets = host.bus.generation.functions_per_chip
        shape = format_bounds((*grid, chiplets) if chiplets > 1 else grid)
        env.set(_TOPOLOGY, shape, "the shape of the job's chips")

    addresses = [f"{name}:{BASE_PORT + chip}" for name in names for chip in share.ids]
    if len(parse_addresses(env.get(_ADDRESSES)) or ()) != len(addresses):
        env.set(_ADDRESSES, ",".join(addresses), "one for each device, in the order of the ranks")
