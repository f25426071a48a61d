"""Rehearse a slice on CPU, with as many devices and with true collectives."""

from __future__ import annotations

import re

from tpulaunch.errors import LaunchError
from tpulaunch.hardware import SliceType
from tpulaunch.host import Host
from tpulaunch.host.packages import release
from tpulaunch.job import Pod
from tpulaunch.options import Options
from tpulaunch.plan import chips
from tpulaunch.plan.engine import Choice
from tpulaunch.plan.environment import Environment

_DEVICE_COUNT_FLAG = "--xla_force_host_platform_device_count"


def devices_here(kind: SliceType, options: Options, peers: Pod | None) -> int:
    per_chip = kind.generation.devices_per_chip
    if options.chips_wanted:
        part = chips.pick(chips.meshes(range(kind.chips_per_host)), options, {}, "chip")
        return 1 if options.debug else len(part) * per_chip
    hosts = peers.size if peers else kind.hosts if options.this_host_only else 1
    devices, rest = divmod(kind.chips * per_chip, hosts)
    if rest:
        raise LaunchError(f"A {kind} cannot be divided among {hosts} hosts. It has {kind.hosts}.")
    return devices


def configure(env: Environment, host: Host, choice: Choice, devices: int, reason: str) -> int:
    """Edit `env` for this host's `devices`, and return how many processes they take."""
    if choice.torch_tpu:
        raise LaunchError(
            "TorchTPU has no CPU device, so --simulate cannot rehearse it. Drop that."
        )
    if choice.engine == "accelerate":
        keep_accelerate_off_xla(env, host)
        env.set("ACCELERATE_USE_CPU", "true", f"{reason}: one CPU process for each device")
    elif choice.torch_xla:
        env.set("PJRT_DEVICE", "CPU", reason)
        env.set("CPU_NUM_DEVICES", "1" if choice.process_per_chip else str(devices), reason)
    elif not choice.process_per_chip:
        _give_jax_devices(env, host, devices, reason)
    return devices if choice.process_per_chip else 1


def keep_accelerate_off_xla(env: Environment, host: Host) -> None:
    if "torch_xla" in host.frameworks:
        env.set("USE_TORCH_XLA", "0", "accelerate would pick XLA whenever torch_xla is installed")


def _give_jax_devices(env: Environment, host: Host, devices: int, reason: str) -> None:
    env.set("JAX_PLATFORMS", "cpu", reason)
    version = release(host.frameworks.get("jax"))
    if not version or version >= (0, 5, 1):
        env.set("JAX_NUM_CPU_DEVICES", str(devices), reason)
    else:
        others = re.sub(rf"{_DEVICE_COUNT_FLAG}=\S*", "", env.get("XLA_FLAGS") or "")
        env.set("XLA_FLAGS", f"{others} {_DEVICE_COUNT_FLAG}={devices}".strip(), reason)
