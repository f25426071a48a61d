"""Parse Python files, and find the modules that they import, without importing any."""

from __future__ import annotations

import ast
import functools
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import all_suffixes
from pathlib import Path

from tpulaunch.errors import LaunchError
from tpulaunch.files import encoding_of

MAX_SOURCE_BYTES = 8 << 20
MAX_LOCAL_MODULES = 500

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef


@dataclass(frozen=True, eq=False)
class Module:
    label: str  # How messages name it.
    tree: ast.Module
    package: str = ""

    @functools.cached_property
    def aliases(self) -> dict[str, str]:
        """What each imported name stands for: `xm` is `torch_xla.core.xla_model`."""
        aliases = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                aliases.update({a.asname: a.name for a in node.names if a.asname})
            elif isinstance(node, ast.ImportFrom):
                base = self.imported_from(node)
                aliases.update({a.asname or a.name: f"{base}.{a.name}" for a in node.names})
        return aliases

    @functools.cached_property
    def definitions(self) -> dict[str, Definition]:
        return {node.name: node for node in self.tree.body if isinstance(node, Definition)}

    def imported_from(self, node: ast.ImportFrom) -> str:
        parts = self.package.split(".") if node.level and self.package else []
        parents = parts[: max(0, len(parts) + 1 - node.level)]
        return ".".join([*parents, *filter(None, [node.module])])

    def imports(self, node: ast.AST) -> list[tuple[str, str | None]]:
        """The (module, name) pairs of an import statement; nothing for any other node."""
        if isinstance(node, ast.Import):
            return [(alias.name, None) for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            return [(self.imported_from(node), alias.name) for alias in node.names]
        return []

    def dotted(self, node: ast.AST) -> str:
        """The full name of a chain such as `xm.all_reduce`; its tail if it starts elsewhere."""
        parts = []
        while isinstance(node, ast.Attribute):
            parts.append(node.attr)
            node = node.value
        head = self.aliases.get(node.id, node.id) if isinstance(node, ast.Name) else ""
        return ".".join([head, *reversed(parts)])

    def where(self, node: ast.AST) -> str:
        line = getattr(node, "lineno", None)
        return f"{self.label}:{line}" if line else self.label


def is_main_guard(node: ast.AST) -> bool:
    if not isinstance(node, ast.If):
        return False
    parts = list(ast.walk(node.test))
    return (
        any(isinstance(part, ast.Name) and part.id == "__name__" for part in parts)
        and any(isinstance(part, ast.Constant) and part.value == "__main__" for part in parts)
        and not any(isinstance(part, ast.NotEq) for part in parts)
    )


def parse_source(source: bytes | str, label: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The ranks will give them.
            # Only a full compile finds a `return` outside a function, and its like.
            compile(source, label, "exec", dont_inherit=True)
            return ast.parse(source, label)
    except SyntaxError as error:
        line = f"\n    {error.text.strip()[:200]}" if error.text else ""
        raise LaunchError(
            f"{label}, line {error.lineno or 1}: {type(error).__name__}: {error.msg}{line}"
        ) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise LaunchError(f"{label} cannot be read as Python: {error}") from None


def parse_file(path: Path, label: str, package: str = "") -> Module:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_SOURCE_BYTES + 1)
    except OSError as error:
        raise LaunchError(f"Cannot read {label}: {error.strerror}.") from None
    if len(source) > MAX_SOURCE_BYTES:
        raise LaunchError(
            f"{label} is over {MAX_SOURCE_BYTES >> 20} MiB, too large for a script. "
            "Check the name, or move its data into another file."
        )
    if encoding_of(source).startswith("utf-16"):
        raise LaunchError(f"{label} is saved as UTF-16, which Python cannot run. Save it as UTF-8.")
    return Module(label, parse_source(source, label), package)


def locate(name: str, folders: Sequence[str]) -> Path | None:
    """The file of a dotted module, or the folder of a namespace package."""
    namespace = None
    for folder in folders:
        base = os.path.join(folder, *name.split("."))
        for path in (os.path.join(base, "__init__.py"), *(base + s for s in all_suffixes())):
            if os.path.isfile(path):
                return Path(path)
        if namespace is None and os.path.isdir(base):
            namespace = Path(base)
    return namespace


class Finder:
    """Sorts imports into the user's own modules, which it parses, and installed libraries."""

    def __init__(self, own_folders: Sequence[str], search_path: Sequence[str]) -> None:
        self._folders = [*own_folders, *search_path]
        self._parsed: dict[str, Module | None] = {}
        self._kinds: dict[str, str] = {}

    def kind(self, name: str) -> str:
        """One of `own`, `standard`, `library` and `missing`."""
        top = name.partition(".")[0]
        if top not in self._kinds:
            self._kinds[top] = self._classify(top)
        return self._kinds[top]

    def _classify(self, top: str) -> str:
        if top in sys.stdlib_module_names:
            path = locate(top, self._folders[:1])
            return "own" if path and path.is_file() else "standard"
        if not top or not (path := locate(top, self._folders)):
            return "missing"
        return "library" if {"site-packages", "dist-packages"} & set(path.parts) else "own"

    def own_modules(self, module: str, name: str | None = None) -> Iterator[Module]:
        """The user's modules that run on `from module import name`, outermost first."""
        if self.kind(module) != "own":
            return
        parts = [*module.split("."), *filter(None, [name])]
        for length in range(1, len(parts) + 1):
            if parsed := self._parse(".".join(parts[:length])):
                yield parsed

    def _parse(self, name: str) -> Module | None:
        if name not in self._parsed and len(self._parsed) < MAX_LOCAL_MODULES:
            path = locate(name, self._folders)
            if not path or path.suffix != ".py":
                return None
            is_package = path.name == "__init__.py"
            label = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
            package = name if is_package else name.rpartition(".")[0]
            try:
                self._parsed[name] = parse_file(path, label, package)
            except LaunchError:
                self._parsed[name] = None  # It may never be imported; if it is, Python will say.
        return self._parsed.get(name)
