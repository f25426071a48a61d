"""A known problem, with its evidence and its fix."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass

SEVERITIES = ("error", "warning", "note")


@dataclass(frozen=True)
class Finding:
    id: str
    severity: str
    evidence: str
    cause: str
    fix: str
    permanent: bool = False
    repair: Callable[[], str] | None = None  # For `doctor --fix`. Returns what it did.

    def to_dict(self) -> dict[str, str]:
        return {key: getattr(self, key) for key in ("id", "severity", "evidence", "cause", "fix")}

    def render(self, with_evidence: bool = True) -> str:
        lines = [f"{self.severity} [{self.id}]: {self.cause}"]
        if with_evidence:
            lines.append(textwrap.indent(self.evidence, "  | ", lambda _: True))
        return "\n".join([*lines, f"  fix: {self.fix}"])


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
