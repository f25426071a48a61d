"""Read a log of any size, and give its findings with the root cause first."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from tpulaunch.diagnose import logtext
from tpulaunch.diagnose.matching import Passage, Pattern
from tpulaunch.diagnose.rule import Rule, Tier
from tpulaunch.diagnose.rules import ANY_SCRIPT, RULES, finding, rule_named
from tpulaunch.diagnose.tracebacks import FirstTraceback, Traceback
from tpulaunch.model.finding import SEVERITIES, Finding
from tpulaunch.redact import Redactor

_OVERLAP = 20  # Lines carried into the next piece, for a message that is cut by its end.
_LAST_LINES = 6  # A warning this near the end is the last thing that happened.
_MOST_LINES_REMEMBERED = 20_000
_DIGITS = b"0123456789"

# The first of these in a line says how its writer saw it. A library that only warns has gone on.
_LEVEL = re.compile(
    r"(?P<mild>^\[?[WI]\d{3,4}\b|^\[?W |^I [ \d]{0,12}\S{1,150}:\d{1,6}\]|[Ww]arning:|\bwarn\("
    # The guest agent passes on all of a startup script's output as INFO.
    r"|\b(WARN|WARNING|INFO(?! startup-script)|DEBUG)\b)"
    r"|Error\b|ERROR|FATAL|INVALID_ARGUMENT|Exception\b"
)
# tpulaunch's own notices, and the source lines that IPython shows around a frame.
_NOT_EVIDENCE = re.compile(r"tpulaunch: (set|unset|note|warning)\b|( {2,6}|-+> ?)\d{1,5} |  fix: ")


@dataclass
class _Hit:
    rule: Rule
    evidence: str
    position: int
    severity: str
    last_seen: int


def explain(pieces: Iterable[str], script: str | None = None) -> list[Finding]:
    """`script` is the command to name in fixes, if it is known."""
    scanner = _Scanner()
    for piece in pieces:
        scanner.read(piece)
    return scanner.findings(script)


class _Scanner:
    def __init__(self) -> None:
        self._hits: dict[Rule, _Hit] = {}
        self._fatal: set[Rule] = set()
        self._tracebacks = FirstTraceback()
        self._position = 0
        self._carried: list[str] = []
        self._dull: set[bytes] = set()

    def read(self, piece: str) -> None:
        # A long log repeats a few lines with other numbers in them, and those need one look only.
        shapes = set(piece.encode(errors="replace").translate(None, _DIGITS).splitlines())
        if piece and shapes <= self._dull and not self._tracebacks.is_reading:
            self._position += piece.count("\n") + 1
            self._carried = [text for _, text in logtext.clean_lines(piece[-2000:])[-_OVERLAP:]]
            self._tracebacks.skip()
            return
        lines = logtext.clean_lines(piece)
        for offset, line in enumerate(lines):
            self._tracebacks.read(line, self._position + offset)
        texts = ["" if _NOT_EVIDENCE.match(text) else text for _, text in lines]
        passage = Passage([*self._carried, *texts])
        for rule in RULES:
            self._search(rule, passage, self._position - len(self._carried))
        if len(piece) > logtext.PIECE // 2:
            self._remember_dull(shapes)
        self._position += len(lines)
        self._carried = list(passage.lines[-_OVERLAP:])

    def _remember_dull(self, shapes: set[bytes]) -> None:
        if len(shapes) + len(self._dull) > _MOST_LINES_REMEMBERED:
            return
        # Once the numbers are gone, a line that could match only with other numbers looks alike.
        numbered = (p for rule in RULES for p in rule.patterns if re.search(r"\d", p))
        anchors = [Pattern.compile(pattern).anchor for pattern in numbered]
        fresh = [shape for shape in shapes - self._dull if len(shape) < 500]
        text = Passage([shape.decode(errors="replace") for shape in fresh]).text
        if b"mostrecentcall" not in text and not any(anchor in text for anchor in anchors):
            self._dull.update(fresh)

    def _search(self, rule: Rule, passage: Passage, base: int) -> None:
        if any(next(passage.matches(pattern), None) for pattern in rule.fatal_with):
            self._fatal.add(rule)
        known = self._hits.get(rule)
        if known and known.severity == rule.severity and not rule.hangs:
            return
        for first, last in sorted(span for each in rule.patterns for span in passage.matches(each)):
            evidence = _evidence(passage, first, last)
            if rule.confirm and not re.search(rule.confirm, evidence):
                continue
            severity = max(rule.severity, _level(passage.lines[first]), key=SEVERITIES.index)
            hit = self._hits.get(rule)
            if not hit or SEVERITIES.index(severity) < SEVERITIES.index(hit.severity):
                hit = self._hits[rule] = _Hit(rule, evidence, base + first, severity, 0)
            hit.last_seen = max(hit.last_seen, base + last)
            if hit.severity == rule.severity and not rule.hangs:
                return

    def findings(self, script: str | None) -> list[Finding]:
        traceback = self._tracebacks.result()
        hits = list(self._hits.values())
        for hit in hits:
            if hit.rule in self._fatal:
                hit.severity = "error"
        if not traceback:
            ignored = self._tracebacks.ignored
            hits = [h for h in hits if h.rule.tier != Tier.EXCEPTION or h.evidence not in ignored]
        hits = _with_exception(hits, traceback)
        if not any(hit.severity == "error" and hit.rule.tier < Tier.WRAPPER for hit in hits):
            for hit in hits:
                at_end = self._position - hit.last_seen <= _LAST_LINES
                if hit.rule.hangs and (at_end or self._tracebacks.interrupted):
                    hit.severity = "error"

        hits.sort(key=lambda hit: (SEVERITIES.index(hit.severity), hit.rule.tier, hit.position))
        if not script:
            script = shlex.quote(traceback.script) if traceback and traceback.script else ANY_SCRIPT
        hide = Redactor({}).text
        best = {hit.rule.id: hit for hit in reversed(hits)}
        return [
            finding(hit.rule, hide(hit.evidence), hit.severity, script=script)
            for hit in hits
            if best[hit.rule.id] is hit
        ]


def _with_exception(hits: list[_Hit], traceback: Traceback | None) -> list[_Hit]:
    """Weigh the first real exception: a rule's, or one that no rule knows."""
    if not traceback:
        return hits
    message = Passage(traceback.message)
    own = [hit for hit in hits if any(next(message.matches(p), None) for p in hit.rule.patterns)]
    kept = [hit for hit in hits if hit.rule.tier != Tier.EXCEPTION or hit in own]
    causes = [hit for hit in kept if hit.severity == "error" and hit.rule.tier == Tier.CAUSE]
    # A known message long after an unknown exception may be only its consequence.
    if any(hit.position <= traceback.position + traceback.length + 40 for hit in causes):
        return [hit for hit in kept if hit.rule.tier != Tier.EXCEPTION]
    if any(hit.severity == "error" for hit in own):
        return kept
    unknown = _Hit(rule_named("unrecognised-error"), str(traceback), traceback.position, "error", 0)
    return [*kept, unknown]


def _evidence(passage: Passage, first: int, last: int) -> str:
    lines = [line.strip() for line in passage.lines[first : last + 1] if line]
    text = " ".join(lines if len(lines) <= 3 else lines[-1:])
    return "".join(c if c.isprintable() else " " for c in text)


def _level(line: str) -> str:
    level = _LEVEL.search(line[:200])
    return "warning" if level and level["mild"] else "error"
