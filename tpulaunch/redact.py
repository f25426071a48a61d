"""Keep secrets out of what tpulaunch prints and stores."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

HIDDEN = "<hidden>"
# Replacing a shorter value wherever it occurs would mangle ordinary text.
_SHORTEST_SEARCHED = 8

_SECRET_NAME = re.compile(
    r"(^|_)(secret|password|passwd|passphrase|apikey|authorization)(_|$)"
    r"|(^|_)(token|pass|pat|auth|credentials?|dsn|key)$"
)
_INNOCENT_NAME = re.compile(
    r"(^|_)(pad|eos|bos|unk|sep|cls|mask|stop|start|end|special|per|max|image)_token$"
    r"|(^|_)(text|label|input|output|target|sort|data|metric|column|cache|rng|prng)_key$"
    r"|_(file|path|dir)$|application_credentials$"
)
_SECRET_VALUE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}"
    r"|sk-[\w-]{20,}|AIza[\w-]{30,}|ya29\.[\w.-]{20,}|AKIA[A-Z0-9]{16}|xox[abprs]-[\w-]{10,})"
    r"|(?<=://)[^\s/@:]{0,200}:[^\s/@]{1,500}(?=@)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]{0,10000}"
)


def is_secret_name(name: str) -> bool:
    words = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    return bool(_SECRET_NAME.search(words)) and not _INNOCENT_NAME.search(words)


def redact_value(name: str, value: str | None) -> str | None:
    if not value:
        return value
    return HIDDEN if is_secret_name(name) else _SECRET_VALUE.sub(HIDDEN, value)


def _named_secrets(args: Sequence[str]) -> dict[int, str]:
    """By position, the values of `--hub_token X`, `--hub_token=X` and `wandb.api_key=X`."""
    found = {}
    for index, arg in enumerate(args):
        before = args[index - 1] if index else ""
        name, _, value = arg.removeprefix("--env=").partition("=")
        if before[:1] == "-" and "=" not in before and arg[:1] != "-" and is_secret_name(before):
            found[index] = arg
        elif value and is_secret_name(name):
            found[index] = value
    return found


def redact_args(args: Sequence[str]) -> list[str]:
    secrets = _named_secrets(args)
    return [
        arg.removesuffix(secrets[index]) + HIDDEN
        if secrets.get(index)
        else _SECRET_VALUE.sub(HIDDEN, arg)
        for index, arg in enumerate(args)
    ]


class Redactor:
    """Hides one job's secrets wherever they turn up: in a traceback, a record or a log."""

    def __init__(
        self,
        environ: Mapping[str, str],
        args: Sequence[str] = (),
        secret_names: Container[str] = (),
    ) -> None:
        values = {v for name, v in environ.items() if name in secret_names or is_secret_name(name)}
        values.update(_named_secrets(args).values())
        for text in (*environ.values(), *args):
            values.update(_SECRET_VALUE.findall(text))
        searched = (value for value in values if len(value) >= _SHORTEST_SEARCHED)
        self.secrets = sorted(searched, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, HIDDEN)
        return _SECRET_VALUE.sub(HIDDEN, text)

    def data(self, value: Any) -> Any:
        """Redact every string of a JSON-like value."""
        if isinstance(value, dict):
            return {key: self.data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value
