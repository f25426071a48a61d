"""What a script and the code that it calls use, as evidence for the choice of engine."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Use:
    name: str
    where: str

    def __str__(self) -> str:
        return f"{self.name} ({self.where})"


@dataclass(frozen=True)
class Usage:
    """Dotted names, short strings and `name=value` settings, each with its first place."""

    reached: Mapping[str, str] = field(default_factory=dict)
    unreached: Mapping[str, str] = field(default_factory=dict)  # In the script's own file.
    imported: Mapping[str, str] = field(default_factory=dict)  # By the script's own file.
    doubt: str = ""  # Why the script may use more than this.
    is_cut_short: bool = False  # Some of the code that it leads to was not read.

    def find(self, pattern: str, reached_only: bool = False) -> Use | None:
        return _first(pattern, self.reached, {} if reached_only else self.unreached)

    def find_import(self, pattern: str) -> Use | None:
        return _first(pattern, self.imported)


def _first(pattern: str, *tables: Mapping[str, str]) -> Use | None:
    matches = re.compile(pattern).fullmatch
    found = (Use(name, at) for places in tables for name, at in places.items() if matches(name))
    return next(found, None)
