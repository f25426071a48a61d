"""One process on each host, which JAX numbers."""

from tpulaunch.engines.base import Choice, Clues, Engine
from tpulaunch.frameworks.jax import JAX, USES_JAX
from tpulaunch.frameworks.torch_tpu import use_of_torch_tpu
from tpulaunch.frameworks.torch_xla import USES_TORCH_XLA
from tpulaunch.model.job import Start


class Jax(Engine):
    name = driver = "jax"
    start, framework = Start.ONCE, JAX

    def recognise(self, clues: Clues) -> Choice | None:
        if clues.find_framework(USES_TORCH_XLA) or use_of_torch_tpu(clues.script, clues.host):
            return None  # One of those has the chips.
        use = clues.find_framework(USES_JAX)
        return Choice(self, JAX, f"it uses {use}") if use else None
