"""Pick the earliest real Python traceback out of a log."""

from __future__ import annotations

import collections
import re
from dataclasses import dataclass, field

from tpulaunch.diagnose.logtext import Line

START = "(most recent call last)"
_FRAMES_KEPT, _GIVE_UP_AFTER, _MESSAGE_LINES = 24, 2000, 4

_NAME = r"(?:[A-Za-z_][\w<>]{0,60}\.){0,9}"
_KNOWN_EXCEPTION = re.compile(
    rf"\s{{0,12}}({_NAME}\w{{0,60}}(?:Error|Exception|Interrupt|Exit|Iteration|Traceback))(?::|$)"
)
_ANY_EXCEPTION = re.compile(rf"({_NAME}_?[A-Z][a-z]+(?:[A-Z][a-z]+)+|[\w.]+\.[A-Z][a-z]\w*)(?::|$)")
_CHAINED = re.compile("During handling of the above|The above exception was the direct cause")
_HARMLESS = re.compile(
    r"Exception ignored|Error in atexit|--- Logging error|Jax plugin configuration error"
    r"|Error in sitecustomize|Error processing line|GetPrototype|WON'T CONVERT"
    r"|matching Triton is not available"
    r"|^\W{0,3}(WARNING|INFO|DEBUG|[WI]\d{4})\b.{0,300}(:$|Traceback)"
)
# These say only that some other process failed or was stopped.
_SECOND_HAND = re.compile(
    r"ChildFailedError|BrokenProcessPool|CalledProcessError|Process(Exited|Raised)Exception"
    r"|SignalException|KeyboardInterrupt|SystemExit|^Exception:\s*$|terminated with (exit|signal)"
    r"|Connection (closed|reset) by peer|Socket closed|Failed to meet rendezvous|Barrier timed out"
    r"|DEADLINE_EXCEEDED|DataLoader worker \(pid|queue\.Empty|ComputationClient already init"
    r"|Watchdog caught|NCCL communicator was aborted|_RemoteTraceback|^EOFError$|BrokenPipeError"
)
_FRAME = re.compile(r"\s*(File[ :]|Cell In|-+> ?\d|\d+ |<ipython|\[?/|\^|~)")


@dataclass
class Traceback:
    position: int
    speaker: str
    harmless: bool
    frames: collections.deque[str] = field(
        default_factory=lambda: collections.deque(maxlen=_FRAMES_KEPT)
    )
    message: list[str] = field(default_factory=list)
    script: str = ""
    length: int = 0

    @property
    def is_real(self) -> bool:
        return bool(self.message) and not self.harmless and not _SECOND_HAND.search(self.message[0])

    def __str__(self) -> str:
        header = [f"Traceback {START}:"] if self.frames else []
        return "\n".join([*header, *dict.fromkeys(self.frames), *self.message])

    def add(self, text: str) -> None:
        self.length += 1
        exception = _KNOWN_EXCEPTION.match(text) or (self.frames and _ANY_EXCEPTION.match(text))
        if exception:
            self.message.append(text.strip())
        elif (
            _FRAME.match(text) or text[0].isspace() or (self.frames and "File " in self.frames[-1])
        ):
            self.frames.append(text[:200])
            top_level = re.search(r'File "([^"]+\.py)", line \d+, in <module>', text)
            if top_level and not self.script and "-packages/" not in text:
                self.script = top_level[1]


class FirstTraceback:
    """Follows each speaker's traceback apart, because ranks print theirs at the same time."""

    def __init__(self) -> None:
        self.found: Traceback | None = None
        self.interrupted = False
        self.ignored: collections.deque[str] = collections.deque(maxlen=100)  # Harmless exceptions.
        self._open: dict[str, Traceback] = {}
        self._previous = ""
        self._last_was_harmless = False
        self._found_ago = 0  # In lines.
        self._bare: Traceback | None = None

    @property
    def is_reading(self) -> bool:
        return bool(self._open) or bool(self.found and self._found_ago < _MESSAGE_LINES)

    def result(self) -> Traceback | None:
        """A lone exception line counts only near the end: people often paste just that."""
        return self.found or self._bare

    def skip(self) -> None:
        self._bare = None

    def read(self, line: Line, position: int) -> None:
        speaker, text = line
        self.interrupted |= "KeyboardInterrupt" in text
        if self.found:
            self._continue_message(line)
        elif START in text:
            harmless = bool(_HARMLESS.search(self._previous) or _HARMLESS.search(text))
            chained_to_noise = bool(_CHAINED.match(self._previous)) and self._last_was_harmless
            # A warning with a prefix on every line has no end to find, and would hide this one.
            if (last := self._open.get(speaker)) and last.harmless and not last.frames:
                harmless |= not last.length
                del self._open[speaker]
            # Without prefixes, another rank's header may land in the middle of this one.
            if speaker not in self._open and len(self._open) < 1000:
                self._open[speaker] = Traceback(position, speaker, harmless or chained_to_noise)
        elif current := self._open.get(speaker):
            self._extend(current, text)
        else:
            self._note_bare(line, position)
        self._previous = text

    def _extend(self, current: Traceback, text: str) -> None:
        current.add(text)
        if current.message or current.length > _GIVE_UP_AFTER:
            del self._open[current.speaker]
            self._last_was_harmless = current.harmless
            self.ignored += current.message if current.harmless else []
        if current.is_real:
            self.found = current
            self._open.clear()

    def _note_bare(self, line: Line, position: int) -> None:
        speaker, text = line
        if self._bare and position - self._bare.position > 60:
            self._bare = None
        if not self._bare and ":" in text and _KNOWN_EXCEPTION.match(text):
            bare = Traceback(
                position, speaker, bool(_HARMLESS.search(text)), message=[text.strip()]
            )
            self._bare = bare if bare.is_real else None

    def _continue_message(self, line: Line) -> None:
        assert self.found
        speaker, text = line
        if self._found_ago >= _MESSAGE_LINES:
            return
        self._found_ago += 1
        last = self.found.message[-1]
        # A wrapped message breaks in the middle of a sentence, at a long line's end.
        unfinished = last.endswith(":") or (len(last) >= 40 and re.match(r"[a-z(]", text))
        fresh = START in text or _FRAME.match(text) or _KNOWN_EXCEPTION.match(text)
        if speaker == self.found.speaker and unfinished and not fresh and "tpulaunch:" not in text:
            self.found.message.append(text)
        else:
            self._found_ago = _MESSAGE_LINES
