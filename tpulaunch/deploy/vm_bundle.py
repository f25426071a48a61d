"""The part of tpulaunch that a VM needs, small enough to travel inside its startup script."""

import ast
import functools
import io
import lzma
import tokenize

from tpulaunch.remote import bundle

# These serve the machine that a job is sent from, and a notebook's cells.
_LEFT_OUT = tuple(
    f"tpulaunch/{name}"
    for name in (
        "cloud/", "templates/", "deploy/startup.py", "deploy/jobset.py", "deploy/templates.py",
        "deploy/vm_bundle.py", "cli/cloud.py", "cli/render.py", "cli/completion.py",
        "diagnose/page.py", "notebook/magic.py", "cli/many_hosts.py", "cli/remote_runs.py",
        "cli/fetch.py", "remote/",
    )
)  # fmt: skip
_KEPT = [f"tpulaunch/remote/{name}.py" for name in ("__init__", "bundle", "setup")]
_SMALLEST = {"preset": 6 | lzma.PRESET_EXTREME, "pb": 0, "lc": 4}


@functools.cache
def archive() -> bytes:
    needed = {
        k: v for k, v in bundle.sources().items() if k in _KEPT or not k.startswith(_LEFT_OUT)
    }
    return bundle.pack({name: without_prose(source) for name, source in needed.items()}, _SMALLEST)


def without_prose(source: bytes) -> bytes:
    """Every line keeps its number. ast.unparse may write what the VM's older Python cannot read."""
    lines = source.splitlines()
    for token in tokenize.tokenize(io.BytesIO(source).readline):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = token.line[: token.start[1]].rstrip().encode()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            more = (node.end_lineno or node.lineno) - node.lineno
            start = lines[node.lineno - 1][: node.col_offset]
            lines[node.lineno - 1 : node.end_lineno] = [start + b'""', *[b""] * more]
    return b"\n".join(lines)
