"""Find the rules' patterns in clean lines, however those were wrapped."""

from __future__ import annotations

import bisect
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_IGNORED = b" \t\r\n\x00'\"`\\"
_GAP = 200
_CURLY_QUOTES = re.compile("[\u2018\u2019\u201c\u201d\u00a0]")


def squash(text: str) -> bytes:
    """Without case, spaces or quotes: the parts of a message that pasting and versions change."""
    text = text if text.isascii() else _CURLY_QUOTES.sub("", text)
    return text.encode(errors="replace").translate(None, _IGNORED).lower()


@dataclass(frozen=True)
class Pattern:
    anchor: bytes  # Its longest run with no digit in it, for a quick first look.
    steps: tuple[tuple[int, re.Pattern[bytes]], ...]  # Each part, and the gap allowed before it.

    @staticmethod
    @functools.cache
    def compile(text: str) -> Pattern:
        steps = tuple(
            (_GAP * len(gap), re.compile(re.escape(squash(part)).replace(rb"\#", rb"\d{1,20}")))
            for gap, part in re.findall("(…*)([^…]+)", text)
        )
        return Pattern(max(map(squash, re.split(r"[…#\d]", text)), key=len), steps)

    def spans(self, text: bytes) -> Iterator[tuple[int, int]]:
        """Each part takes its first match and is never tried again, so nothing backtracks."""
        if self.anchor not in text:
            return
        for first in self.steps[0][1].finditer(text):
            end = first.end()
            for gap, part in self.steps[1:]:
                found = part.search(text, end, end + gap + len(part.pattern))
                if not found:
                    break
                end = found.end()
            else:
                yield first.start(), end


class Passage:
    """Some lines, searchable as one text."""

    def __init__(self, lines: Sequence[str]) -> None:
        self.lines = lines
        self._squashed = list(map(squash, lines))
        self.text = b"".join(self._squashed)

    @functools.cached_property
    def _ends(self) -> list[int]:
        return list(itertools.accumulate(map(len, self._squashed)))

    def matches(self, pattern: str) -> Iterator[tuple[int, int]]:
        """The first and last line of each match, each pair once."""
        previous = None
        for start, end in Pattern.compile(pattern).spans(self.text):
            lines = bisect.bisect_right(self._ends, start), bisect.bisect_left(self._ends, end)
            if lines != previous:
                yield lines
            previous = lines
