"""How ranks are started. Each engine has a module here, with its evidence and its process model."""

from __future__ import annotations

from dataclasses import replace

from tpulaunch.engines.accelerate import Accelerate
from tpulaunch.engines.base import Choice, Clues, Engine
from tpulaunch.engines.jax import Jax
from tpulaunch.engines.python import Program, Python, SpawningPython
from tpulaunch.engines.spmd import Spmd
from tpulaunch.engines.torchrun import Torchrun
from tpulaunch.engines.xmp import Xmp

__all__ = ["BY_NAME", "Choice", "Clues", "Engine", "choose"]

# The first to recognise a script runs it. The last takes any.
_ENGINES = (Program(), SpawningPython(), Spmd(), Accelerate(), Torchrun(), Xmp(), Jax(), Python())
BY_NAME = {engine.name: engine for engine in _ENGINES}


def choose(clues: Clues, requested: str = "auto") -> Choice:
    found = next(choice for engine in _ENGINES if (choice := engine.recognise(clues)))
    script = clues.script
    if script.target.program:  # --engine is for the commands inside it.
        return found
    if requested in BY_NAME:
        return BY_NAME[requested].impose(clues.host, found)
    if script.wants and script.wants[0] in BY_NAME:
        name, reason = script.wants[0], f"it has asked for {script.wants[1]}"
    elif script.launcher and found.runs_plainly:
        name, reason = script.launcher.engine, f"its command was `{script.launcher.name}`"
        name = "xmp" if name == "torchrun" and found.framework.torch_xla else name
    else:
        return found
    return replace(BY_NAME[name].impose(clues.host, found), reason=reason)
