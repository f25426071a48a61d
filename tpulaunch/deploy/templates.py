"""Fill in the files under templates/. Whoever passes a value has quoted it for its place."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from tpulaunch.errors import LaunchError
from tpulaunch.redact import HIDDEN, redact_args, redact_value
from tpulaunch.remote.bundle import TEMPLATES


def render(name: str, /, **values: object) -> str:
    # One pass, so that a value which looks like a placeholder stays as it is.
    return re.sub(r"@@(\w+)@@", lambda slot: str(values[slot[1]]), (TEMPLATES / name).read_text())


def refuse_secrets(env: Mapping[str, str], words: Sequence[str], why: str, safe_way: str) -> None:
    names = [f"--env {name}" for name, value in env.items() if redact_value(name, value) != value]
    hidden = redact_args(words)
    for position, word in enumerate(hidden):
        if word != words[position]:
            names.append(hidden[position - 1] if word == HIDDEN and position else word)
    if names:
        raise LaunchError(f"{names[0]:.100} looks like a secret, and {why}. {safe_way}")
