"""What an engine is, and the choice of one for a script."""

from __future__ import annotations

from dataclasses import dataclass

from tpulaunch.frameworks import Framework
from tpulaunch.frameworks.jax import USES_JAX
from tpulaunch.frameworks.torch_xla import USES_TORCH_XLA
from tpulaunch.host import Host
from tpulaunch.model.environment import Environment
from tpulaunch.model.job import Start
from tpulaunch.script import Script
from tpulaunch.script.usage import Use

_ANY_FRAMEWORK = f"{USES_JAX}|{USES_TORCH_XLA}"


@dataclass(frozen=True)
class Clues:
    script: Script
    env: Environment
    host: Host

    def find(self, pattern: str, reached_only: bool = False) -> Use | None:
        return self.script.usage.find(pattern, reached_only)

    def find_framework(self, pattern: str) -> Use | None:
        """An import counts too, but only where the script is seen to use no framework."""
        if use := self.find(pattern):
            return use
        return None if self.find(_ANY_FRAMEWORK) else self.script.usage.find_import(pattern)


class Engine:
    name: str
    start: Start
    driver: str  # The module of `worker.drivers` that starts its ranks.
    framework: Framework  # That of its jobs, unless the evidence names another.
    package: str | None = None  # What it cannot run without.
    elastic = False  # Whether torchrun's agent starts its ranks.
    plain = False  # It is how Python would run the script, which may never open a chip.
    may_run_jax = True

    def recognise(self, clues: Clues) -> Choice | None:
        """A choice of this engine, if the script shows a need for it."""
        raise NotImplementedError

    def impose(self, host: Host, found: Choice | None) -> Choice:
        """For --engine. `found` is what the script's own evidence gives, if there is a script."""
        return Choice(self, self.framework, IMPOSED)

    def prepare(self, env: Environment, script: Script | None) -> None:
        """Set whatever the engine itself needs."""


IMPOSED = "chosen with --engine"


@dataclass(frozen=True)
class Choice:
    engine: Engine
    framework: Framework
    reason: str

    @property
    def replicates(self) -> bool:
        return self.engine.start is Start.PER_DEVICE

    @property
    def runs_plainly(self) -> bool:
        """Once, as Python would run it, and with no spawn of its own."""
        return self.engine.plain and not self.process_per_chip

    @property
    def process_per_chip(self) -> bool:
        return self.engine.start is not Start.ONCE
