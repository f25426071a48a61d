"""This very tpulaunch as an archive, for hosts that have only a bare Python."""

from __future__ import annotations

import functools
import hashlib
import io
import tarfile
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]

# Run as `python3 -c STUB DIGEST`. It asks for the archive only if this host lacks it.
STUB = r"""
import io, os, sys
if sys.version_info < (3, 10):
    sys.exit("tpulaunch needs python3 to be 3.10 or later, and it is " + sys.version.split()[0])
home = os.path.expanduser("~/.cache/tpulaunch/agents/" + sys.argv[1])
if not os.path.isdir(home):
    import shutil, tarfile
    sys.stdout.buffer.write(b'\x01tpulaunch {"kind": "send-bundle", "size": 0}\n')
    sys.stdout.flush()
    archive = tarfile.open(fileobj=io.BytesIO(sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))))
    draft = home + "." + os.urandom(6).hex()
    archive.extraction_filter = getattr(tarfile, "data_filter", None)
    archive.extractall(draft)
    try:
        os.rename(draft, home)
    except OSError:
        shutil.rmtree(draft)
sys.path[:] = [home] + [entry for entry in sys.path if entry]
from tpulaunch.pod.agent import main
main()
"""


@functools.cache
def _sources() -> dict[str, bytes]:
    paths = sorted(PACKAGE.rglob("*.py"))
    return {f"tpulaunch/{path.relative_to(PACKAGE)}": path.read_bytes() for path in paths}


@functools.cache
def digest() -> str:
    return hashlib.sha256(b"\0".join(n.encode() + s for n, s in _sources().items())).hexdigest()[
        :16
    ]


@functools.cache
def archive() -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:xz") as tar:
        for name, source in _sources().items():
            entry = tarfile.TarInfo(name)
            entry.size = len(source)
            tar.addfile(entry, io.BytesIO(source))
    return buffer.getvalue()


def command(interpreter: str, module: str) -> list[str]:
    """Runs a module's `main()` from this copy of tpulaunch, under any Python."""
    return [interpreter, str(PACKAGE / "boot.py"), module]
