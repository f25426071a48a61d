"""Which engine a script turned out to need, so that its next run starts that way."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from tpulaunch.files import write_whole
from tpulaunch.records.folders import learned_folder
from tpulaunch.redact import redact_args
from tpulaunch.script import Script


def _file(script: Script, environ: Mapping[str, str]) -> Path:
    """Other numbers make no other job, but another word may be another mode."""
    words = [script.target.path, script.target.function, *redact_args(script.args)]
    shape = re.sub(r"(?<=[='])[\d.e-]+(?=')", "0", ascii(words))
    digest = hashlib.sha256(shape.encode() + Path(script.target.path).read_bytes())
    return learned_folder(environ) / digest.hexdigest()[:24]


def recall(script: Script, environ: Mapping[str, str]) -> tuple[str, str] | None:
    """The engine, and what the script asked for."""
    with contextlib.suppress(OSError, ValueError):
        engine, what = _file(script, environ).read_text().split(" ", 1)
        return engine, what
    return None


def remember(script: Script, environ: Mapping[str, str], engine: str, what: str) -> None:
    with contextlib.suppress(OSError):
        write_whole(_file(script, environ), [f"{engine} {what}".encode()])
