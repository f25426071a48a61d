"""Run a cell or a function that a notebook has sent, and send back what it asked for."""

from __future__ import annotations

import builtins
import contextlib
import linecache
import mmap
import os
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from tpulaunch.worker.channel import memory_file
from tpulaunch.worker.context import current
from tpulaunch.worker.hooks import after_import
from tpulaunch.worker.portable import ResultPickler
from tpulaunch.worker.preload import started_runtime


@dataclass
class Parcel:
    """What to run: a cell with the variables that it needs, or a call."""

    variables: dict[str, Any] = field(default_factory=dict)
    cell: tuple[str, str] | None = None  # Its name and its source.
    wanted: tuple[str, ...] = ()  # The names of --out.
    call: Callable[[], Any] | None = None


@dataclass
class Label:
    """Follows the parcel, because it lists what pickling the parcel came across."""

    definitions: list[Any]  # The classes and functions that went by value.
    named: dict[str, Any]  # Those of them that the caller's `__main__` has.
    sources: dict[str, list[str]]
    submodules: list[str]
    random_states: dict[str, Any]
    seed: int  # For a generator that the caller has not imported.


@dataclass
class Reply:
    value: Any = None
    problems: dict[str, str] = field(default_factory=dict)  # What could not be sent, and why.


_opening = threading.Lock()


def main_namespace() -> dict[str, Any]:
    """Where the sent functions keep their globals: with the cell's, as they did in the kernel."""
    return vars(sys.modules["__main__"])


def run(fd: int, module: types.ModuleType, rank: int) -> None:
    parcel, label = _open(fd)
    namespace = vars(module)
    namespace.update({**label.named, **parcel.variables})
    if parcel.cell:
        name, source = parcel.cell
        exec(compile(source, name, "exec", dont_inherit=True), namespace)
    result = parcel.call() if parcel.call else None

    if parcel.wanted or parcel.call:
        _finish_pending_work()
    if parcel.call:
        _reply({"the result": result}, label, rank)
    elif parcel.wanted and rank == 0:
        _reply({name: namespace[name] for name in parcel.wanted if name in namespace}, label, rank)


def _open(fd: int) -> tuple[Parcel, Label]:
    with _opening, mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as file:
        unpickler = pickle.Unpickler(file)
        parcel, label = unpickler.load(), unpickler.load()
        # Else a second rank in this process would share, and rebind, the first one's classes.
        cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
        for name in label.submodules:
            with contextlib.suppress(ImportError):
                __import__(name)
        for name, lines in label.sources.items():
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        if not hasattr(builtins, "display"):
            vars(builtins)["display"] = print  # IPython gives every cell one.
            _take_random_state(label)
    return parcel, label


def _take_random_state(label: Label) -> None:
    """Once for each process, so that replicas are built equal, as they are after a fork."""
    states = label.random_states
    random.setstate(states["random"])

    def set_numpy(module: Any) -> None:
        module.set_state(states["numpy"]) if "numpy" in states else module.seed(label.seed)

    def set_torch(torch: Any) -> None:
        if "torch" in states:
            torch.default_generator.set_state(states["torch"])
        else:
            torch.default_generator.manual_seed(label.seed)

    after_import("numpy.random", set_numpy)
    after_import("torch", set_torch)


def _finish_pending_work() -> None:
    """On every rank: a lazy graph with a collective would hang the one that reads a tensor."""
    if (xm := sys.modules.get("torch_xla.core.xla_model")) and started_runtime():
        getattr(sys.modules["torch_xla"], "sync", xm.mark_step)()


def _reply(values: dict[str, Any], label: Label, rank: int) -> None:
    fd = memory_file()

    def write(reply: Reply) -> str | None:
        with open(fd, "r+b", closefd=False) as file:
            file.seek(0)
            file.truncate()
            try:
                ResultPickler(file, label.definitions).dump(reply)
            except Exception as error:
                return f"{type(error).__name__}: {error}"[:300]
        return None

    if write(Reply(values)):  # One bad value must not cost the others.
        tried = {name: write(Reply(value)) for name, value in values.items()}
        problems = {name: problem for name, problem in tried.items() if problem}
        write(Reply({name: values[name] for name in values if name not in problems}, problems))
    current().channel.send("result", [fd], rank=rank)
    os.close(fd)
