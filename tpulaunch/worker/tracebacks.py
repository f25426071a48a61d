"""Format an exception as the user would have seen it without a launcher."""

from __future__ import annotations

import json
import os
import traceback
from collections.abc import Sequence

from tpulaunch.worker.channel import LARGEST_MESSAGE

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


_CALLS_THE_SCRIPT = (f"{PACKAGE_FOLDER}worker/script.py", "/torch_xla/_internal/pjrt.py:__call__")


def users_frames(frames: Sequence[tuple[str, str]]) -> list[int]:
    """Given each frame's file and function, outermost first: those that are not the launch's."""
    boundaries = (
        index
        for index, (path, function) in enumerate(frames)
        if path.endswith(_CALLS_THE_SCRIPT) or f"{path}:{function}".endswith(_CALLS_THE_SCRIPT)
    )
    inside = range(max(boundaries, default=-1) + 1, len(frames))
    return [i for i in inside if not frames[i][0].startswith((PACKAGE_FOLDER, "<frozen importlib"))]


def users_own(error: BaseException) -> str:
    top = traceback.TracebackException.from_exception(error)
    pending = [top]
    for each in pending:
        kept = users_frames([(frame.filename, frame.name) for frame in each.stack])
        each.stack[:] = [each.stack[index] for index in kept]
        pending += filter(None, [each.__cause__, each.__context__])
    return _shorten("".join(top.format()))


def _shorten(text: str) -> str:
    """XLA can put a whole program in one message; both ends of it say the most."""
    shortened, keep = text, 16_000
    while len(shortened) > 2 * keep + 100 or len(json.dumps(shortened)) > LARGEST_MESSAGE - 8192:
        shortened = f"{text[:keep]}\n[{len(text) - 2 * keep:,} characters cut]\n{text[-keep:]}"
        if len(json.dumps(shortened)) > LARGEST_MESSAGE - 8192:
            keep //= 2
    return shortened
