"""Something that tpulaunch tells the user about a job."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    severity: str  # "warning" or "note"
    text: str
    topic: str = ""  # The job does not bring it up again.

    @classmethod
    def warning(cls, text: str, topic: str = "") -> Notice:
        return cls("warning", text, topic)

    @classmethod
    def note(cls, text: str) -> Notice:
        return cls("note", text)

    def __str__(self) -> str:
        return f"{self.severity}: {self.text}"
