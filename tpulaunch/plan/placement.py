"""Place a job on this host's chips, on simulated ones or on none, and repair what that needs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tpulaunch.host import Host
from tpulaunch.host.variables import is_true, parse_index
from tpulaunch.job import Pod
from tpulaunch.options import Options
from tpulaunch.plan import chips, pods, runtime, simulation, topology
from tpulaunch.plan.engine import Choice
from tpulaunch.plan.environment import Environment
from tpulaunch.plan.model import Notice
from tpulaunch.ranges import name_all


@dataclass(frozen=True)
class Placement:
    device: str
    machine: str
    runtime: str = "pjrt"
    processes: int = 1
    threads: int = 1
    process_env: list[dict[str, str]] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    device_files: list[str] = field(default_factory=list)
    pod: Pod | None = None


def place(
    env: Environment, host: Host, choice: Choice, options: Options, group: Pod | None = None
) -> Placement:
    """`group` holds the hosts that a fan-out has started."""
    if choice.replicates and is_true(env.get("XLA_USE_SPMD")):
        env.unset("XLA_USE_SPMD", "SPMD needs a single process, and this engine starts several")
    if options.simulate:
        placement = _simulated(env, host, choice, options, group)
    elif why := chips.why_no_tpu(host, env, choice.jax, options.require_tpu):
        placement = _without_tpu(env, host, choice, options, why)
    else:
        placement = _on_tpu(env, host, choice, options)
        pods.check_started_whole(placement.pod, group)
    if placement.device != "tpu" and group and group.size > 1 and not options.this_host_only:
        placement = replace(placement, pod=group)
    if choice.torch_xla and "torch_xla" in host.frameworks:
        runtime.help_torch_xla_load(env, host, on_tpu=placement.device == "tpu")
    return placement


def _simulated(
    env: Environment, host: Host, choice: Choice, options: Options, group: Pod | None
) -> Placement:
    assert options.simulate
    hosts = group.size if group and not options.this_host_only else options.simulate.hosts
    processes = simulation.configure(env, host, choice, options.simulate, hosts)
    return Placement("simulated", f"a simulated {options.simulate}", processes=processes)


def _without_tpu(
    env: Environment, host: Host, choice: Choice, options: Options, why: str
) -> Placement:
    selected = runtime.select(host, choice, options.runtime, on_tpu=False)
    threads = 1
    if choice.engine == "accelerate":
        simulation.keep_accelerate_off_xla(env, host)
    elif choice.torch_xla and selected == "xrt":
        runtime.configure_xrt(env, host, devices=1, on_tpu=False)
    elif choice.torch_xla:
        runtime.configure_pjrt(env, on_tpu=False)
        if choice.process_per_chip:
            threads = parse_index(env.get("CPU_NUM_DEVICES")) or 1
    hint = "" if host.chips else " (--simulate v5e-8 rehearses one)"
    notice = Notice.warning(f"{why}; running without one{hint}")
    return Placement("cpu", "a machine with no TPU", selected, threads=threads, notices=[notice])


def _on_tpu(env: Environment, host: Host, choice: Choice, options: Options) -> Placement:
    selected = runtime.select(host, choice, options.runtime, on_tpu=True)
    share = chips.Share(())
    if host.chips:
        share = chips.inherited_share(host, env, options.this_host_only)
    machine = f"{host.platform} {host.accelerator_type or host.generation or 'TPU Node'}"
    notices = []
    if share.partial or share.alone:
        part = name_all("chip", share.ids) if share.partial else "this host"
        notices.append(Notice.note(f"using {part} alone: {share.reason}"))

    if selected == "xrt":
        devices = runtime.xrt_devices(host, len(share.ids))
        runtime.configure_xrt(env, host, devices, on_tpu=True)
        processes = devices if choice.process_per_chip else 1
        return Placement("tpu", machine, selected, processes, notices=notices)

    process_env = topology.repair(env, host, share, choice) if host.chips else []
    if choice.torch_xla:
        runtime.configure_pjrt(env, on_tpu=True)
    if choice.engine == "accelerate" and not is_true(env.get("USE_TORCH_XLA") or "1"):
        env.unset("USE_TORCH_XLA", "it would keep every rank on CPU")
    if choice.engine == "accelerate" and is_true(env.get("ACCELERATE_USE_CPU")):
        env.unset("ACCELERATE_USE_CPU", "it would keep every rank on CPU")
    if choice.jax and env.get("JAX_PLATFORMS") == "":
        env.unset("JAX_PLATFORMS", "when empty, it lets JAX fall back to CPU")
    processes, threads = 1, 1
    if choice.process_per_chip and host.bus.generation:
        processes, threads = len(share.ids), host.bus.generation.threads_per_process
    files = [host.bus.functions[chip].device_file or "" for chip in share.ids]
    pod = None if share.alone else pods.of_slice(host, env)
    return Placement("tpu", machine, selected, processes, threads, process_env, notices, files, pod)
