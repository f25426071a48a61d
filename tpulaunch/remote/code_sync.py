"""A host's copy of the client's folder. It never touches a file that the job made."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from tpulaunch.errors import LaunchError
from tpulaunch.files import write_whole


def inside(folder: Path, name: str) -> Path:
    if os.path.isabs(name) or ".." in Path(name).parts or not Path(name).parts:
        raise LaunchError(f"{name!r} is not a path inside the folder.")
    return folder / name


class SyncedFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._index = folder.with_name(f".{folder.name}.json")
        self._sent: dict[str, list[object]] = {}  # What came, and how the file looked then.
        self._manifest: Mapping[str, str] = {}
        with contextlib.suppress(OSError, ValueError):
            self._sent = json.loads(self._index.read_text())

    def compare(self, manifest: Mapping[str, str]) -> list[str]:
        """Remove what the client no longer has, and return the files that it must send."""
        self._manifest = manifest
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        for name in self._sent.keys() - manifest.keys():
            path = inside(self.folder, name)
            if self._sent.pop(name)[1:] == _looks(path):
                path.unlink()
                with contextlib.suppress(OSError):
                    os.removedirs(path.parent)
        self.folder.mkdir(parents=True, exist_ok=True)
        return list(self._stale())

    def _stale(self) -> Iterator[str]:
        for name, content in self._manifest.items():
            path = inside(self.folder, name)
            if self._sent.get(name) == [content, *_looks(path)]:
                continue
            if content.startswith("-> "):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
                path.symlink_to(content[3:])
                self._sent[name] = [content, *_looks(path)]
            else:
                yield name

    def receive(self, name: str, blocks: Iterable[bytes]) -> None:
        path, content = inside(self.folder, name), self._manifest[name]
        write_whole(path, blocks, executable=content.startswith("x"))
        self._sent[name] = [content, *_looks(path)]

    def save(self) -> None:
        write_whole(self._index, [json.dumps(self._sent).encode()])


def _looks(path: Path) -> list[object]:
    try:
        status = path.lstat()
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]
