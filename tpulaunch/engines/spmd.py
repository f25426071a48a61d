"""One torch_xla process on each host, which shards its tensors over every chip."""

import re

from tpulaunch.engines.base import Choice, Clues, Engine
from tpulaunch.frameworks.torch_xla import IN_TORCH_XLA, TORCH_XLA, USES_ACCELERATE, USES_TORCH_XLA
from tpulaunch.host.variables import is_true
from tpulaunch.model.environment import Environment
from tpulaunch.model.job import Start
from tpulaunch.script import Script

ENABLES_SPMD = rf"{IN_TORCH_XLA}use_spmd"
_SHARDS = rf"{IN_TORCH_XLA}(spmd|xla_sharding|spmd_fully_sharded_data_parallel)(\..+)?"
_FSDP_V2_IN_JSON = re.compile(r"""xla_fsdp_v2["']?\s*[:=]\s*["']?(true|1)""", re.IGNORECASE)


class Spmd(Engine):
    name, driver = "spmd", "once"
    start, framework, package = Start.ONCE, TORCH_XLA, "torch_xla"
    may_run_jax = False

    def recognise(self, clues: Clues) -> Choice | None:
        reason = _evidence(clues.script, clues.env)
        return Choice(self, TORCH_XLA, reason) if reason else None

    def prepare(self, env: Environment, script: Script | None) -> None:
        if not script:
            env.set("XLA_USE_SPMD", "1", "the engine is spmd")
        elif not script.usage.find(ENABLES_SPMD):
            env.set("XLA_USE_SPMD", "1", "the script does not turn SPMD on itself")


def _evidence(script: Script, env: Environment) -> str | None:
    find = script.usage.find
    if use := find(rf"{ENABLES_SPMD}|{_SHARDS}|xla_fsdp_v2=(True|1)"):
        return f"it uses {use}"
    if any(map(_FSDP_V2_IN_JSON.search, [*script.args, *script.argument_files.values()])):
        return "its arguments turn on xla_fsdp_v2"
    if not find(rf"{USES_TORCH_XLA}|{USES_ACCELERATE}"):
        return None
    setting = env.get("XLA_USE_SPMD")
    for write in (*script.preamble.literal_writes, *script.preamble.computed_writes):
        overridden = "XLA_USE_SPMD" in env.given or (write.only_if_unset and setting is not None)
        if write.name == "XLA_USE_SPMD" and write.value is not None and not overridden:
            setting = write.value
    return f"XLA_USE_SPMD={setting}" if is_true(setting) else None
