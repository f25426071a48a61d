"""Collect what a script and its own modules use, as evidence for the choice of engine."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from tpulaunch.script.modules import Definition, Finder, Module, is_main_guard

# After these, any function of the script may run without being named.
_CALLS_ANYTHING = ("Fire", "globals", "locals", "eval")


@dataclass(frozen=True)
class Use:
    name: str
    where: str

    def __str__(self) -> str:
        return f"{self.name} ({self.where})"


@dataclass(frozen=True)
class Usage:
    """Dotted names, and settings written as `name=value`, each with its first place."""

    reached: Mapping[str, str] = field(default_factory=dict)
    unreached: Mapping[str, str] = field(default_factory=dict)  # In the script's own file.

    def find(self, pattern: str, reached_only: bool = False) -> Use | None:
        matches = re.compile(pattern).fullmatch
        for places in (self.reached, {} if reached_only else self.unreached):
            for name, where in places.items():
                if matches(name):
                    return Use(name, where)
        return None


def survey(script: Module, finder: Finder, function: str | None, skip_guard: bool) -> Usage:
    walk = _Walk(finder)
    walk.enter(script, with_guard=not skip_guard)
    if function:
        walk.mention(function)
    walk.finish()
    if walk.mentioned.intersection(_CALLS_ANYTHING) and not skip_guard:
        for name in script.definitions:
            walk.mention(name)
        walk.finish()

    reached = dict(walk.places)
    for name in script.definitions:
        walk.mention(name)
    walk.finish()
    return Usage(reached, {name: at for name, at in walk.places.items() if name not in reached})


class _Walk:
    """Follows imports of the user's modules, and enters a definition once its name is mentioned.

    So a shared helper file does not speak for a script that never calls its TPU code.
    """

    def __init__(self, finder: Finder) -> None:
        self.places: dict[str, str] = {}
        self.mentioned: set[str] = set()
        self._finder = finder
        self._entered: set[Module] = set()
        self._dormant: defaultdict[str, list[tuple[Module, ast.AST]]] = defaultdict(list)
        self._pending: list[tuple[Module, ast.AST]] = []

    def enter(self, module: Module, with_guard: bool = False) -> None:
        if module in self._entered:
            return
        self._entered.add(module)
        for node in module.tree.body:
            if is_main_guard(node) and not with_guard:
                continue
            # A decorator may register a definition that nothing names.
            dormant = isinstance(node, Definition) and not node.decorator_list
            if dormant and (name := getattr(node, "name", "")) not in self.mentioned:
                self._dormant[name].append((module, node))
            else:
                self._pending.append((module, node))

    def mention(self, name: str) -> None:
        self.mentioned.add(name)
        self._pending += self._dormant.pop(name, [])

    def finish(self) -> None:
        for module, statement in self._pending:  # It grows on the way.
            for node in ast.walk(statement):
                for name in self._names_in(module, node):
                    self.places.setdefault(name, module.where(node))
        self._pending.clear()

    def _names_in(self, module: Module, node: ast.AST) -> list[str]:
        if isinstance(node, ast.Name | ast.Attribute):
            name = module.dotted(node)
            self.mention(name.rpartition(".")[2])
            return [name]
        if isinstance(node, ast.FunctionDef):
            return [f"def {node.name}"]
        if isinstance(node, ast.keyword) and node.arg:
            return [_setting(node.arg, node.value)]
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            return [_setting(k.value, v) for k, v in pairs if isinstance(k, ast.Constant)]
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return [repr(node.value)] if len(node.value) < 40 else []
        names = []
        for imported, member in module.imports(node):
            for own in self._finder.own_modules(imported, member):
                self.enter(own)
            names.append(f"{imported}.{member}" if member else imported)
        return names


def _setting(name: object, value: ast.AST) -> str:
    return f"{name}={value.value!s:.40}" if isinstance(value, ast.Constant) else f"{name}=..."
