"""Tell TorchTPU the slice. Its own helper asks no metadata, and so cannot find a pod's hosts."""

from __future__ import annotations

from tpulaunch.errors import LaunchError
from tpulaunch.hardware import CHIP_BOUNDS, format_bounds, parse_bounds
from tpulaunch.host import Host
from tpulaunch.host.variables import parse_addresses
from tpulaunch.plan.chips import Share
from tpulaunch.plan.environment import Environment
from tpulaunch.plan.topology import BASE_PORT

_TOPOLOGY, _ADDRESSES = "TORCH_TPU_TOPOLOGY", "TORCH_TPU_SLICEBUILDER_ADDRESSES"


def check(host: Host, share: Share) -> None:
    if host.generation in ("v2", "v3"):
        raise LaunchError(
            f"TorchTPU needs a v4 or later, and this is a {host.generation}. Use torch_xla."
        )
    if share.ids != tuple(range(len(share.ids))):
        raise LaunchError(
            "TorchTPU gives each process the chip of its local rank, so part of a host must start "
            "at chip 0. Free those chips, or use another host."
        )


def configure(env: Environment, host: Host, share: Share) -> None:
    """Values that already fit the job are kept."""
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
