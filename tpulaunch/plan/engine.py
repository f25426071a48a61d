"""Choose the engine from what the script uses. The first rule that finds evidence wins."""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass, replace

from tpulaunch.errors import LaunchError
from tpulaunch.host import Host
from tpulaunch.host.variables import is_true
from tpulaunch.job import REPLICATING
from tpulaunch.plan.environment import Environment
from tpulaunch.script import Script

_XLA = r"torch_xla\.(?:.+\.)?"
_LIGHTNING = r"(lightning|pytorch_lightning|lightning_fabric)\.(.+\.)?(Trainer|Fabric|LightningCLI)"

SPAWNS = (
    rf"{_XLA}(spawn|launch|run_multiprocess)|accelerate\.(.+\.)?notebook_launcher|{_LIGHTNING}"
    r"|tpulaunch\.launch"
)
ENABLES_SPMD = rf"{_XLA}use_spmd"
SPMD = rf"{ENABLES_SPMD}|{_XLA}(spmd|xla_sharding|spmd_fully_sharded_data_parallel)(\..+)?"
TRAINER = r"(transformers|trl|sentence_transformers|setfit|optimum)\.(.+\.)?\w*Trainer"
ACCELERATE = rf"accelerate\.(.+\.)?(Accelerator|PartialState)|{TRAINER}"
DATA_PARALLEL = (
    rf"{_XLA}((get|get_local|global|local|is_master)_ordinal|(xrt_)?world_size|optimizer_step"
    r"|all_reduce|all_gather|all_to_all|reduce_scatter|reduce_gradients|mesh_reduce|rendezvous"
    r"|collective_\w+|broadcast_master_param|MpDeviceLoader|ParallelLoader|xla_backend"
    r"|XlaFullyShardedDataParallel|ZeroRedundancyOptimizer)|def _mp_fn|'xla://'"
)
PROCESS_GROUP = r"torch\.distributed\.(.+\.)?init_(process_group|device_mesh)"
TORCH_SPAWNS = r"(torch\.)?multiprocessing\.(.+\.)?(spawn|start_processes)"
TORCH_TPU = r"torch(_|\.)tpu(\..+)?|'(.*:)?tpu_dist'"
TORCH_XLA = r"torch_xla(\..+)?"
JAX = r"(jax|flax|optax|equinox|haiku|torchax|numpyro)(\..+)?"
TENSORFLOW = r"(tensorflow|keras|tf_keras|keras_hub|keras_nlp)(\..+)?"

_FSDP_V2_IN_JSON = re.compile(r"""xla_fsdp_v2["']?\s*[:=]\s*["']?(true|1)""", re.IGNORECASE)


@dataclass(frozen=True)
class Choice:
    engine: str
    reason: str
    torch_xla: bool = False  # Whether the job reaches the chips through torch_xla.
    spawns_itself: bool = False
    jax: bool = False
    torch_tpu: bool = False

    @property
    def replicates(self) -> bool:
        return self.engine in REPLICATING

    @property
    def process_per_chip(self) -> bool:
        return self.replicates or self.spawns_itself

    @property
    def uses_tpu(self) -> bool:
        return self.torch_xla or self.jax or self.torch_tpu

    @property
    def xla_without_tpu(self) -> bool:
        """Whether it uses torch_xla on CPU too. accelerate has a CPU path of its own."""
        return self.torch_xla and self.engine != "accelerate"

    @classmethod
    def named(cls, engine: str, reason: str, frameworks: Container[str] = ()) -> Choice:
        if engine == "torchrun":  # With no script to read, what is installed decides.
            torch_tpu = "torch_tpu" in frameworks
            return cls(engine, reason, torch_xla=not torch_tpu, torch_tpu=torch_tpu)
        torch_xla = engine in ("xmp", "accelerate", "spmd")
        return cls(engine, reason, torch_xla=torch_xla, jax=engine == "jax")


def choose(script: Script, env: Environment, host: Host, requested: str = "auto") -> Choice:
    choice, reason = _from_evidence(script, env, host), "chosen with --engine"
    if requested == "python":
        choice = replace(choice, engine=requested, reason=reason)
    elif requested == "torchrun":
        choice = Choice(requested, reason, choice.torch_xla, torch_tpu=choice.torch_tpu)
    elif requested != "auto":
        choice = Choice.named(requested, reason)

    has_threads = host.bus.generation and host.bus.generation.threads_per_process > 1
    if choice.engine == "torchrun" and choice.torch_xla and has_threads:
        obstacle = f"torchrun cannot run the two threads of a {host.generation} chip"
        if requested == "torchrun":
            raise LaunchError(f"{obstacle}. Use --engine xmp, where xla:// works too.")
        return Choice.named("xmp", f"{choice.reason}, and {obstacle}")
    return choice


def _from_evidence(script: Script, env: Environment, host: Host) -> Choice:
    find = script.usage.find
    if use := find(SPAWNS, reached_only=not script.idle_functions):
        reason = f"it spawns for itself: {use}"
        return Choice("python", reason, torch_xla=True, spawns_itself=True)
    if evidence := _spmd_evidence(script, env):
        return Choice.named("spmd", evidence)
    if use := find(ACCELERATE):
        return Choice.named("accelerate", f"it uses {use}")
    if choice := _plain_torch(script, host):
        return choice
    if use := find(DATA_PARALLEL):
        verb = "has" if use.name.startswith("def ") else "uses"
        return Choice.named("xmp", f"it {verb} {use}")
    if use := find(TORCH_XLA):
        reason = f"it uses {use}, but no ordinal, collective or parallel loader"
        return Choice("python", reason, torch_xla=True)
    if use := find(JAX):
        return Choice.named("jax", f"it uses {use}")
    if use := find(TENSORFLOW):
        return Choice(
            "python", f"it uses {use}, which drives every chip from one process", jax=True
        )
    return Choice("python", "it uses no TPU framework")


def _plain_torch(script: Script, host: Host) -> Choice | None:
    """A process group, or TorchTPU, which loads itself and may show only as a device's name."""
    find = script.usage.find
    xla, tpu = find(f"{TORCH_XLA}|'xla://'"), find(TORCH_TPU)
    if "torch_tpu" in host.frameworks and find(r"torch\..+"):
        tpu = tpu or find(r"'tpu(:\d)?'")
    if tpu and xla:  # It can use either.
        tpu, xla = (tpu, None) if "torch_tpu" in host.frameworks else (None, xla)
    group, spawns = find(PROCESS_GROUP, reached_only=True), find(TORCH_SPAWNS, reached_only=True)
    if group and not spawns and not find("def _mp_fn"):
        return Choice("torchrun", f"it uses {group}", bool(xla), torch_tpu=bool(tpu))
    return Choice("python", f"it uses {tpu}", torch_tpu=True) if tpu else None


def _spmd_evidence(script: Script, env: Environment) -> str | None:
    find = script.usage.find
    if use := find(rf"{SPMD}|xla_fsdp_v2=(True|1)"):
        return f"it uses {use}"
    if any(map(_FSDP_V2_IN_JSON.search, [*script.args, *script.argument_files.values()])):
        return "its arguments turn on xla_fsdp_v2"
    if not find(rf"{TORCH_XLA}|{ACCELERATE}"):
        return None
    setting = env.get("XLA_USE_SPMD")
    for write in (*script.preamble.literal_writes, *script.preamble.computed_writes):
        overridden = "XLA_USE_SPMD" in env.given or (write.only_if_unset and setting is not None)
        if write.name == "XLA_USE_SPMD" and write.value is not None and not overridden:
            setting = write.value
    return f"XLA_USE_SPMD={setting}" if is_true(setting) else None
