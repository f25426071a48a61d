"""The working folder as it was at launch, ready to be sent to any number of hosts."""

from __future__ import annotations

import hashlib
import os
import shutil
import socket
import stat
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tpulaunch.errors import LaunchError
from tpulaunch.remote.frames import BLOCK

MAX_BYTES, MAX_FILES = 500 << 20, 50_000
_NEVER_SENT = (".git", "__pycache__", ".ipynb_checkpoints")


class Snapshot:
    def __init__(self, folder: Path, needed: Sequence[str] = ()) -> None:
        """`needed` are files that the job cannot do without, which go even if they are ignored."""
        origin = hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{folder}")).hexdigest()[:8]
        self.name = f"{folder.name or 'root'}-{origin}"
        self.manifest: dict[str, str] = {}  # By path: its mode and digest, or "-> target".
        self._places: dict[str, tuple[int, int]] = {}
        self._store = tempfile.TemporaryFile()  # noqa: SIM115
        for name in _within_limits(folder, {*_list_files(folder, needed), *needed}):
            try:
                self._add(folder, name)
            except OSError as error:
                raise LaunchError(
                    f"Cannot copy {name}: {error.strerror}. Mend it, or add it to .gitignore."
                ) from None
        self._store.flush()

    def _add(self, folder: Path, name: str) -> None:
        path = folder / name
        if path.is_symlink() and not _leaves_for_a_file(folder, path):
            self.manifest[name] = f"-> {os.readlink(path)}"
            return
        digest, start = hashlib.sha256(), self._store.tell()
        with path.open("rb") as file:
            while block := file.read(BLOCK):
                digest.update(block)
                self._store.write(block)
        self._places[name] = start, self._store.tell()
        self.manifest[name] = f"{'x' if os.access(path, os.X_OK) else '-'} {digest.hexdigest()}"

    def blocks(self, name: str) -> Iterator[bytes]:
        start, end = self._places[name]
        for offset in range(start, end, BLOCK):
            yield os.pread(self._store.fileno(), min(BLOCK, end - offset), offset)


def _leaves_for_a_file(folder: Path, link: Path) -> bool:
    """Such a link would dangle on the host, so the file goes in its place."""
    stays = not os.path.isabs(os.readlink(link)) and link.resolve().is_relative_to(folder.resolve())
    return not stays and link.is_file()


def _list_files(folder: Path, needed: Sequence[str] = ()) -> list[str]:
    if not shutil.which("git"):
        raise LaunchError("Sending the folder needs git, which reads .gitignore. Install it.")
    listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listing += [f"--exclude={name}" for name in _NEVER_SENT]
    names = _git(folder, *listing)
    if not names or (needed and needed[0] not in names):
        # It is in no repository, or in one that ignores it whole. An empty one serves as well.
        with tempfile.TemporaryDirectory() as empty:
            _git(folder, "init", "--quiet", "--bare", "--template=", empty)
            names = _git(folder, f"--git-dir={empty}", "--work-tree=.", *listing)
    environments = tuple(n.removesuffix("pyvenv.cfg") for n in names if n.endswith("/pyvenv.cfg"))
    files = []
    for name in (name.rstrip("/") for name in names if not name.startswith(environments)):
        if (folder / name / ".git").exists() and not (folder / name).is_symlink():
            files += [f"{name}/{inner}" for inner in _list_files(folder / name)]
        else:
            files.append(name)
    return files


def _git(folder: Path, *arguments: str) -> list[str]:
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    return [os.fsdecode(name) for name in done.stdout.split(b"\0") if name]


def _within_limits(folder: Path, names: set[str]) -> list[str]:
    if len(names) > MAX_FILES:
        raise LaunchError(
            f"{folder} has {len(names):,} files to send, and the limit is {MAX_FILES:,}. "
            "Run from the project's own folder, or list its data in .gitignore."
        )
    sizes = {}
    for name in sorted(names):
        path = folder / name
        if path.is_symlink():
            sizes[name] = path.stat().st_size if _leaves_for_a_file(folder, path) else 0
        elif os.path.lexists(path) and stat.S_ISREG((status := path.lstat()).st_mode):
            sizes[name] = status.st_size
    if (total := sum(sizes.values())) > MAX_BYTES:
        biggest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
        listed = ", ".join(f"{name} ({sizes[name] >> 20} MiB)" for name in biggest)
        raise LaunchError(
            f"{folder} has {total >> 20} MiB to send, and the limit is {MAX_BYTES >> 20}. The "
            f"biggest: {listed}. List them in .gitignore, and let the hosts read data from a bucket."
        )
    return list(sizes)
