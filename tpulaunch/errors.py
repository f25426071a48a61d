"""The errors that tpulaunch raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable


class LaunchError(Exception):
    """A request refused before anything started. The message names the cause and the fix."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    import difflib

    nearest = difflib.get_close_matches(word[:200], list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
