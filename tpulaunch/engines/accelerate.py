"""A rank on each device, through `accelerate launch`."""

from tpulaunch.engines.base import Choice, Clues, Engine
from tpulaunch.frameworks.torch_xla import ACCELERATE, USES_ACCELERATE
from tpulaunch.model.job import Start


class Accelerate(Engine):
    name = driver = package = "accelerate"
    start, framework = Start.PER_DEVICE, ACCELERATE

    def recognise(self, clues: Clues) -> Choice | None:
        use = clues.find(USES_ACCELERATE)
        return Choice(self, ACCELERATE, f"it uses {use}") if use else None
