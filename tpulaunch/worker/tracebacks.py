"""Format an exception as the user would have seen it without a launcher."""

from __future__ import annotations

import json
import os
import traceback

from tpulaunch.worker.channel import LARGEST_MESSAGE

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


def is_launcher_frame(filename: str) -> bool:
    return filename.startswith((PACKAGE_FOLDER, "<frozen importlib"))


def users_own(error: BaseException) -> str:
    top = traceback.TracebackException.from_exception(error)
    pending = [top]
    for each in pending:
        kept = [frame for frame in each.stack if not is_launcher_frame(frame.filename)]
        each.stack[:] = kept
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
