"""Place a job on this host's chips, on simulated ones, on GPUs or on none, and repair to suit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tpulaunch.errors import LaunchError
from tpulaunch.host import Host
from tpulaunch.host.variables import is_true, parse_index
from tpulaunch.job import Pod
from tpulaunch.options import Options
from tpulaunch.plan import chips, gpus, pods, runtime, simulation, topology, torch_tpu
from tpulaunch.plan.engine import Choice
from tpulaunch.plan.environment import Environment
from tpulaunch.plan.model import Notice
from tpulaunch.ranges import count, name_all


@dataclass(frozen=True)
class Placement:
    device: str
    machine: str
    runtime: str = "pjrt"
    on_xla: bool = False
    processes: int = 1
    threads: int = 1
    process_env: list[dict[str, str]] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    chip_ids: Sequence[int] = ()  # Or those of the GPUs that an option chose.
    pod: Pod | None = None


def place(
    env: Environment,
    host: Host,
    choice: Choice,
    options: Options,
    group: Pod | None = None,
    taken: Mapping[int, str] | None = None,
) -> Placement:
    """`group` holds the hosts that a fan-out has started, and `taken` the holder of each chip."""
    if choice.replicates and is_true(env.get("XLA_USE_SPMD")):
        env.unset("XLA_USE_SPMD", "SPMD needs a single process, and this engine starts several")
    peers = group if group and group.size > 1 and not options.this_host_only else None
    if options.simulate:
        placement = _simulated(env, host, choice, options, peers)
    elif not (why := chips.why_no_tpu(host, env, choice.jax, options.require_tpu)):
        placement = _on_tpu(env, host, choice, options, taken or {})
        pods.check_started_whole(placement.pod, group)
    elif why == chips.NO_TPU and gpus.suit(host, env, choice):
        placement = replace(_on_gpus(env, host, choice, options, taken or {}), pod=peers)
    else:
        placement = replace(_on_cpu(env, host, choice, options, why), pod=peers)
    if choice.torch_xla and "torch_xla" in host.frameworks:
        runtime.help_torch_xla_load(env, host, on_tpu=placement.device == "tpu")
    if placement.processes > 1 and (choice.engine == "torchrun" or placement.device != "tpu"):
        env.setdefault("OMP_NUM_THREADS", "1", "the ranks share this machine's cores")
    return placement


def _simulated(
    env: Environment, host: Host, choice: Choice, options: Options, peers: Pod | None
) -> Placement:
    assert options.simulate
    kind, on_xla = options.simulate, choice.xla_without_tpu
    if on_xla and not choice.process_per_chip:
        peers = None  # torch_xla cannot join CPU processes in one mesh, so one has every device.
    devices = simulation.devices_here(kind, options, peers)
    processes = simulation.configure(env, host, choice, devices, f"--simulate {kind}")
    machine = f"a simulated {kind}"
    return Placement("simulated", machine, on_xla=on_xla, processes=processes, pod=peers)


def _on_gpus(
    env: Environment, host: Host, choice: Choice, options: Options, taken: Mapping[int, str]
) -> Placement:
    ids = gpus.narrow(host, env, options, taken)
    number = len(gpus.visible(host, env))
    if choice.engine == "accelerate":
        simulation.keep_accelerate_off_xla(env, host)
    processes = number if choice.replicates else 1
    return Placement(
        "gpu", f"{count(number, 'GPU')}, with no TPU", processes=processes, chip_ids=ids
    )


def _on_cpu(env: Environment, host: Host, choice: Choice, options: Options, why: str) -> Placement:
    selected = runtime.select(host, choice, options.runtime, on_tpu=False)
    threads, on_xla = 1, choice.xla_without_tpu
    if choice.engine == "accelerate":
        simulation.keep_accelerate_off_xla(env, host)
    elif on_xla and selected == "xrt":
        runtime.configure_xrt(env, host, devices=1, on_tpu=False)
    elif on_xla:
        runtime.configure_pjrt(env, on_tpu=False)
        if choice.process_per_chip and not options.debug:
            threads = parse_index(env.get("CPU_NUM_DEVICES")) or 1
    hint = "" if host.chips else " (--simulate v5e-8 rehearses one)"
    notices = [Notice.warning(f"{why}; running without one{hint}")]
    machine = "a machine with no TPU"
    return Placement("cpu", machine, selected, on_xla, threads=threads, notices=notices)


def _on_tpu(
    env: Environment, host: Host, choice: Choice, options: Options, taken: Mapping[int, str]
) -> Placement:
    selected = runtime.select(host, choice, options.runtime, on_tpu=True)
    share = chips.share_of(host, env, options, taken) if host.chips else chips.Share(())
    machine = f"{host.platform} {host.accelerator_type or host.generation or 'TPU Node'}"
    placement = Placement("tpu", machine, selected, choice.torch_xla)
    if share.partial or share.alone:
        part = name_all("chip", share.ids) if share.partial else "this host"
        placement.notices.append(Notice.note(f"using {part} alone: {share.reason}"))

    if selected == "xrt":
        if options.chips_wanted:
            raise LaunchError("XRT cannot use part of a TPU. Drop --chips, --chip-ids and --debug.")
        devices = runtime.xrt_devices(host, len(share.ids))
        runtime.configure_xrt(env, host, devices, on_tpu=True)
        return replace(placement, processes=devices if choice.process_per_chip else 1)

    metadata_is_silent = not host.metadata and not env.get("TPU_SKIP_MDS_QUERY")
    process_env = topology.repair(env, host, share, choice) if host.chips else []
    _keep_off_cpu(env, choice)
    if choice.torch_tpu:
        torch_tpu.check(host, share)
        if choice.replicates:
            torch_tpu.configure(env, host, share)
    elif choice.engine == "torchrun" and not choice.torch_xla:
        text = "its process group is neither torch_xla's nor TorchTPU's, so it will not use the TPU"
        placement.notices.append(Notice.warning(text))
    if choice.process_per_chip and host.bus.generation:
        threads = 1 if options.debug else host.bus.generation.threads_per_process
        placement = replace(placement, processes=len(share.ids), threads=threads)
    pod = None if share.alone else pods.of_slice(host, env)
    if pod and metadata_is_silent:
        text = (
            "the metadata server did not answer, so libtpu knows this pod only from its variables. "
            "If it has wraparound links or several slices, set TPU_TOPOLOGY_WRAP and MEGASCALE_*."
        )
        placement.notices.append(Notice.warning(text))
    return replace(placement, process_env=process_env, chip_ids=share.ids, pod=pod)


def _keep_off_cpu(env: Environment, choice: Choice) -> None:
    if choice.torch_xla:
        runtime.configure_pjrt(env, on_tpu=True)
    if choice.engine == "accelerate" and not is_true(env.get("USE_TORCH_XLA") or "1"):
        env.unset("USE_TORCH_XLA", "it would keep every rank on CPU")
    if choice.engine == "accelerate" and is_true(env.get("ACCELERATE_USE_CPU")):
        env.unset("ACCELERATE_USE_CPU", "it would keep every rank on CPU")
    if choice.jax and env.get("JAX_PLATFORMS") == "":
        env.unset("JAX_PLATFORMS", "when empty, it lets JAX fall back to CPU")
