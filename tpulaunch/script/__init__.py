"""Resolve the target and read it, without running it, into a frozen `Script`."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tpulaunch.files import read_saved_text
from tpulaunch.model.job import Target
from tpulaunch.script import entry, preamble, target, usage
from tpulaunch.script.modules import Finder
from tpulaunch.script.preamble import Preamble
from tpulaunch.script.usage import Usage

__all__ = ["Script", "read"]


@dataclass(frozen=True)
class Script:
    target: Target
    args: Sequence[str]
    usage: Usage
    preamble: Preamble
    argument_files: Mapping[str, str]  # The text of JSON and YAML files that its arguments name.
    idle_functions: Sequence[str] = ()  # Set when it defines these and would do nothing.
    sent: bool = False  # It is a cell or a function, which starts from its caller's random state.


def read(
    spec: str,
    args: Sequence[str],
    cwd: Path,
    as_module: bool = False,
    search_path: Sequence[str] | None = None,
) -> Script:
    libraries = _library_path() if search_path is None else search_path
    found, module = target.resolve(spec, as_module, cwd, libraries)
    finder = Finder(found.sys_path, libraries)
    named = found.function is not None
    function = entry.choose(module, found.function)
    return Script(
        target=dataclasses.replace(found, function=function),
        args=list(args),
        usage=usage.survey(module, finder, function, skip_guard=named),
        preamble=preamble.read(module, finder, skip_guard=named),
        argument_files=_settings_files(args, cwd),
        idle_functions=() if function else entry.idle_functions(module),
    )


def _library_path() -> list[str]:
    """sys.path without its first entry, which is the launcher's own folder."""
    return sys.path if getattr(sys.flags, "safe_path", False) else sys.path[1:]


def _settings_files(args: Sequence[str], cwd: Path) -> dict[str, str]:
    files = {}
    for arg in args:
        name = arg.partition("=")[2] if arg.startswith("-") else arg
        try:
            path = cwd / name
            is_settings = name.endswith((".json", ".yaml", ".yml"))
            if is_settings and path.is_file() and path.stat().st_size < 65_536:
                files[name] = read_saved_text(path)
        except (OSError, ValueError):
            continue
    return files
