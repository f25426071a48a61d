"""The plan of a launch: what will run, in which environment, and why."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tpulaunch import patches
from tpulaunch.job import Job
from tpulaunch.ranges import count
from tpulaunch.redact import Redactor, redact_args, redact_value


@dataclass(frozen=True, repr=False)
class Change:
    """One variable set, changed or, when `new` is None, removed."""

    name: str
    old: str | None
    new: str | None
    reason: str

    def to_dict(self) -> dict[str, str | None]:
        old, new = redact_value(self.name, self.old), redact_value(self.name, self.new)
        return {"name": self.name, "old": old, "new": new, "reason": self.reason}

    def __repr__(self) -> str:
        old, new = (_brief(redact_value(self.name, value)) for value in (self.old, self.new))
        if self.new is None:
            return f"unset {self.name}={old}: {self.reason}"
        was = "" if self.old in (None, self.new) else f" (was {old})"
        return f"set {self.name}={new}{was}: {self.reason}"


def _brief(value: str | None) -> str:
    text = value or ""
    text = text if len(text) <= 100 else text[:97] + "..."
    return text if text and text.isprintable() and " " not in text else repr(text)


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


@dataclass(frozen=True)
class Plan:
    job: Job
    reason: str  # For the engine.
    machine: str  # Such as "kaggle v3-8".
    environ: Mapping[str, str]
    changes: list[Change]
    notices: list[Notice]
    chip_ids: Sequence[int]  # Of the chips that the job will open, or the GPUs that it chose.
    needs_tpu: bool  # False for a script that shows no sign of using the chips that it is given.

    @property
    def layout(self) -> str:
        job = self.job
        processes = count(job.processes, "process")
        if job.spawns_itself:
            return f"1 process that starts {count(job.ranks, 'rank')}"
        if job.threads > 1:
            return f"{job.ranks} ranks, as {processes} of {job.threads} threads"
        return processes if job.driver_is_rank else count(job.ranks, "rank")

    @property
    def headline(self) -> str:
        return f"{self.layout} on {self.place}; engine {self.job.engine}: {self.reason}"

    @property
    def place(self) -> str:
        pod = self.job.pod
        return f"each of {pod.size} hosts, {self.machine}" if pod else self.machine

    def describe(self) -> str:
        job, shown = self.job, self.to_dict()
        called = f", then {job.target.function}()" if job.target.function else ""
        libraries = dict.fromkeys(name.replace(":", ".").split(".")[0] for name in shown["preload"])
        rows = {
            "script": [shlex.join([job.target.argv0, *shown["args"]]) + called],
            "engine": [f"{job.engine}: {self.reason}"],
            "runs as": [f"{self.layout} on {self.place}"],
            "runtime": [job.runtime],
            "preload": [", ".join(libraries) or "nothing"],
            "env": [repr(change) for change in self.changes] or ["unchanged"],
            "patches": [f"{each['name']}: {each['purpose']}" for each in shown["patches"]],
        }
        lines = [
            f"{'' if position else label:9}{text}"
            for label, texts in rows.items()
            for position, text in enumerate(texts)
        ]
        return Redactor(self.environ, job.args).text("\n".join([*lines, *map(str, self.notices)]))

    def to_dict(self) -> dict[str, Any]:
        job = self.job
        return {
            "engine": job.engine,
            "reason": self.reason,
            "runtime": job.runtime,
            "device": job.device,
            "machine": self.machine,
            "hosts": job.hosts,
            "chip_ids": list(self.chip_ids),
            "ranks": job.ranks,
            "processes": job.processes,
            "threads": job.threads,
            "script": job.target.path,
            "function": job.target.function,
            "args": redact_args(job.args),
            "preload": job.imports if job.preload else [],
            "env": [change.to_dict() for change in self.changes],
            "process_env": job.process_env,
            "notices": [{"severity": each.severity, "text": each.text} for each in self.notices],
            "patches": patches.describe(job),
        }
