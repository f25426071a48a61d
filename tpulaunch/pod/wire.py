"""The hosts' channel: lines of JSON. It carries plain data, and never a command or a pickle."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from tpulaunch.supervise.outcome import Failure, Outcome

Message = dict[str, Any]

LONGEST_LINE = 1 << 20
PING_EVERY = 1.0
_MOST_FAILURES, _LONGEST_TEXT = 64, 40_000


def silence_limit() -> float:
    """How long a host may say nothing before it counts as lost."""
    with contextlib.suppress(KeyError, ValueError):
        return max(2 * PING_EVERY, float(os.environ["TPULAUNCH_HOST_TIMEOUT"]))
    return 30.0


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(silence_limit())
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, type_: str, **fields: Any) -> None:
        """A broken link is noticed by whoever reads it."""
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(json.dumps({"type": type_, **fields}).encode() + b"\n")

    def messages(self) -> Iterator[Message]:
        """Ends when the link closes, falls silent, or says something that is no message."""
        with (
            contextlib.suppress(OSError, ValueError, RecursionError),
            self._connection.makefile("rb") as lines,
        ):
            while isinstance(message := json.loads(lines.readline(LONGEST_LINE)), dict):
                yield message

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()


def encode_outcome(outcome: Outcome) -> Message:
    """Only the first failure goes whole. The rest are there to be folded."""
    failures = [
        {
            **vars(failure),
            "traceback": failure.traceback[-_LONGEST_TEXT if not position else -4000 :],
            "last_words": failure.last_words[-_LONGEST_TEXT if not position else -1000 :],
        }
        for position, failure in enumerate(outcome.failures[:_MOST_FAILURES])
    ]
    return {"state": outcome.state, "status": outcome.status, "failures": failures}


def decode_outcome(data: Any) -> Outcome:
    """Raises KeyError, TypeError or ValueError for anything that is not one."""
    failures = [_decode_failure(fields) for fields in data["failures"]]
    if data["state"] not in ("succeeded", "failed", "interrupted"):
        raise ValueError(data["state"])
    if (data["state"] == "failed") != bool(failures):
        raise ValueError("a failure must have a cause")
    return Outcome(data["state"], int(data["status"]) & 0xFF, failures)


def _decode_failure(fields: Any) -> Failure:
    errors: Sequence[Any] = fields["errors"]
    return Failure(
        who=str(fields["who"]),
        rank=None if fields["rank"] is None else int(fields["rank"]),
        host=str(fields["host"]),
        time=float(fields["time"]),
        status=int(fields["status"]) & 0xFF,
        what=str(fields["what"]),
        traceback=str(fields["traceback"]),
        last_words=str(fields["last_words"]),
        log=fields["log"] and str(fields["log"]),
        errors=tuple(map(str, errors)),
        batch_size=int(fields.get("batch_size", 0)),
        is_local=False,
    )
