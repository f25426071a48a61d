"""How ranks are started. Each engine has a module here, with its evidence and its process model."""

from __future__ import annotations

from tpulaunch.engines.accelerate import Accelerate
from tpulaunch.engines.base import Choice, Clues, Engine
from tpulaunch.engines.jax import Jax
from tpulaunch.engines.python import Python, SpawningPython
from tpulaunch.engines.spmd import Spmd
from tpulaunch.engines.torchrun import Torchrun
from tpulaunch.engines.xmp import Xmp

__all__ = ["BY_NAME", "Choice", "Clues", "Engine", "choose"]

# The first to recognise a script runs it. The last takes any.
_ENGINES = (SpawningPython(), Spmd(), Accelerate(), Torchrun(), Xmp(), Jax(), Python())
BY_NAME = {engine.name: engine for engine in _ENGINES}


def choose(clues: Clues, requested: str = "auto") -> Choice:
    found = next(choice for engine in _ENGINES if (choice := engine.recognise(clues)))
    return BY_NAME[requested].impose(clues.host, found) if requested in BY_NAME else found
