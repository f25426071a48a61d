"""How a job ended, and the report that tells the user."""

from __future__ import annotations

import re
import signal
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from tpulaunch.diagnose.model import Finding
from tpulaunch.ranges import name_all

REFUSED = 2
HOST_LOST = 69  # EX_UNAVAILABLE.
HUNG = 124  # As timeout(1) exits.

MEETING = "the meeting"

# What a rank says when another has gone. It can be noticed before the death that caused it.
_ECHO = re.compile(
    r"Connection (closed|reset) by peer|Socket closed|BrokenProcessPool|ChildFailedError"
    r"|JAX distributed service detected fatal|Coordination service agent|leader task was preempted"
    r"|gloo.*(Read error|Broken pipe|Connection refused)|Gloo \w+ failed"
)
_USAGE_STATUS = 2  # argparse, click and Fire.


@dataclass(frozen=True)
class Failure:
    who: str  # "rank 3", or a process that is no rank.
    rank: int | None
    host: str
    time: float
    status: int
    what: str  # "raised ValueError", "was killed by SIGSEGV"
    traceback: str = ""
    last_words: str = ""  # The end of its output.
    shown: bool = False  # Whether the user has already seen that output.
    log: str | None = None
    errors: Sequence[str] = ()  # The exception's class and its bases.
    batch_size: int = 0  # What auto_find_batch_size was trying.
    is_local: bool = True  # False once it has come through the hosts' channel.

    @property
    def is_echo(self) -> bool:
        return bool(_ECHO.search(self.traceback[-2000:] if self.errors else self.last_words))


@dataclass(frozen=True)
class Outcome:
    state: str  # "succeeded", "failed" or "interrupted"
    status: int
    failures: Sequence[Failure] = field(default_factory=tuple)  # The cause comes first.
    findings: Sequence[Finding] = ()
    results: Mapping[int, int] = field(default_factory=dict)  # A notebook's open files, by rank.

    @classmethod
    def of(cls, failures: Sequence[Failure]) -> Outcome:
        ordered = sorted(failures, key=lambda failure: (failure.is_echo, failure.time))
        return cls("failed", ordered[0].status, ordered)

    def to_dict(self) -> dict[str, Any]:
        kept = ("who", "rank", "host", "status", "what", "traceback", "log")
        failures = [{key: asdict(failure)[key] for key in kept} for failure in self.failures]
        findings = [finding.to_dict() for finding in self.findings]
        return {
            "state": self.state,
            "status": self.status,
            "failures": failures,
            "findings": findings,
        }

    @property
    def smaller_batch(self) -> int:
        """What auto_find_batch_size should try next, or 0. It does not shrink evaluation's."""
        first = self.failures[0]
        too_large = any(finding.id == "hbm-oom" for finding in self.findings)
        in_training = "in evaluation_loop" not in first.traceback
        return first.batch_size // 2 if too_large and in_training else 0

    @property
    def incurable(self) -> str | None:
        """Why a restart would fail the same way, if it would."""
        first = self.failures[0]
        if first.who == MEETING:
            return "the hosts did not meet"
        if {"ImportError", "SyntaxError"} & set(first.errors):
            return f"a restart cannot cure {first.errors[0]}"
        if first.status == _USAGE_STATUS and "usage" in first.last_words.lower():
            return "the script refused its arguments"
        if self.findings and self.findings[0].permanent:
            return f"a restart cannot cure {self.findings[0].id}"
        return None


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def describe_death(code: int, out_of_memory: bool) -> tuple[int, str]:
    """The exit status and the words for a process that ended with `code`, negative for a signal."""
    if code >= 0:
        return code, f"exited with status {code}"
    if out_of_memory and -code == signal.SIGKILL:
        return 128 - code, "was killed by the kernel (SIGKILL): the host ran out of memory"
    meaning = signal.strsignal(-code) if -code != signal.SIGKILL else None
    return 128 - code, f"was killed by {signal_name(-code)}" + (f" ({meaning})" if meaning else "")


def report(outcome: Outcome) -> str:
    """The first failure in full, with those like it folded in; then a line for each other kind."""
    groups: defaultdict[object, list[Failure]] = defaultdict(list)
    for failure in outcome.failures:
        places = re.findall(r'^ *File ".*", line \d+', failure.traceback, re.MULTILINE)
        groups[(failure.what, *places)].append(failure)
    alike, *later = groups.values()
    first = alike[0]

    if len(alike) == 1:
        lines = [" ".join(filter(None, [first.who, first.host and f"on {first.host}", first.what]))]
    else:
        what = first.what.replace("was ", "were ", 1)
        lines = [f"{_names(alike)} {what}; the first was {first.who} on {first.host}"]
    if first.traceback:
        lines.append(first.traceback.rstrip())
    if first.status == HUNG:  # Each host has its own ranks' stacks.
        others = (each for each in outcome.failures[1:] if each.status == HUNG)
        return "\n".join([*lines, *(each.traceback for each in others)])
    if first.last_words and not first.errors and not first.shown:
        lines.append("Its last output:\n" + _indent(first.last_words))
    if len({_message(failure) for failure in alike}) > 1:
        lines.append("The other ranks' messages differ; each is in its log.")
    lines += [f"Later, {_names(group)}: {_message(group[0])}" for group in later[:5]]
    for finding in outcome.findings:
        lines.append(finding.render(with_evidence=finding.evidence not in "\n".join(lines)))
    if first.log:
        lines.append(f"Log: {first.log}")
    return "\n".join(lines)


def _names(group: Sequence[Failure]) -> str:
    ranks = [failure.rank for failure in group if failure.rank is not None]
    others = [failure.who for failure in group if failure.rank is None]
    if len(others) > 2:
        others = [f"{len(others)} processes"]
    return " and ".join([name_all("rank", ranks), *others] if ranks else others)


def _message(failure: Failure) -> str:
    """The exception's own line, or else what happened."""
    pattern = rf"^[\w.<>]*\b{re.escape(failure.errors[0])}\b.*" if failure.errors else "(?!)"
    lines = re.findall(pattern, failure.traceback, re.MULTILINE)
    return str(lines[-1][:200]) if lines else failure.what


def _indent(text: str) -> str:
    return "\n".join(f"  {line}" for line in text.splitlines())
