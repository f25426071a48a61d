"""Rehearse a slice on CPU, with as many devices and with true collectives."""

from __future__ import annotations

import re

from tpulaunch.errors import LaunchError
from tpulaunch.hardware import SliceType
from tpulaunch.host import Host
from tpulaunch.host.packages import release
from tpulaunch.plan.engine import Choice
from tpulaunch.plan.environment import Environment

_DEVICE_COUNT_FLAG = "--xla_force_host_platform_device_count"


def configure(env: Environment, host: Host, choice: Choice, kind: SliceType, hosts: int) -> int:
    """Edit `env` for one of `hosts`, and return how many processes its rehearsal takes."""
    devices, rest = divmod(kind.chips * kind.generation.devices_per_chip, hosts)
    if rest:
        raise LaunchError(f"A {kind} cannot be divided among {hosts} hosts. It has {kind.hosts}.")
    reason = f"--simulate {kind}"
    if choice.engine == "accelerate":
        keep_accelerate_off_xla(env, host)
        env.set("ACCELERATE_USE_CPU", "true", f"{reason}: one CPU process for each device")
        env.setdefault("OMP_NUM_THREADS", "1", f"{reason}: the ranks share this machine's cores")
        return devices
    if choice.process_per_chip:
        raise LaunchError(
            "--simulate rehearses JAX, SPMD, Accelerate and Trainer scripts, not torch_xla's "
            "collectives. Drop it to run on one CPU device."
        )
    if choice.torch_xla:
        env.set("PJRT_DEVICE", "CPU", reason)
        env.set("CPU_NUM_DEVICES", str(devices), reason)
    else:
        _give_jax_devices(env, host, devices, reason)
    return 1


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
