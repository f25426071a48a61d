"""Describe what programs may rely on, using nothing but that.

`python -m rig.interface` prints it, for a release to keep under tests/data.
"""

import contextlib
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

import tpulaunch
from rig.project import Project
from tpulaunch.cli import main

JSON_COMMANDS = (
    "info --json",
    "env --json --env A=b",
    "run --dry-run --json --env A=b ok.py",
    "run --dry-run --json --hosts a,b ok.py",
    "run --detach --json ok.py",
    "run fails.py",
    "ps --json",
    "explain --json",
    "doctor --json",
    "tpu create box --type v5e-8 --project lab --zone us-central1-a --dry-run",
)
STATUS_COMMANDS = (
    "run ok.py",
    "run exits.py",
    "run crashes.py",
    "run missing.py",
    "run --hang-timeout 0.2 hangs.py",
    "doctor --json --timeout soon",
    "--version",
)
SCRIPTS = {
    "ok.py": "",
    "fails.py": "import not_installed",
    "exits.py": "raise SystemExit(7)",
    "crashes.py": "import os; os.kill(os.getpid(), 9)",
    "hangs.py": "import time; time.sleep(999)",
}


def key_paths(value, path=""):
    if isinstance(value, list):
        return {each for item in value for each in key_paths(item, f"{path}[]")}
    if not isinstance(value, dict) or path.endswith(("frameworks", "versions")):
        return {path}
    return {path}.union(*(key_paths(item, f"{path}.{key}") for key, item in value.items()))


def help_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([*command, "--help"])
    return printed.getvalue()


def command_line(project):
    for command in re.findall(r"(?m)^  (\S+(?: \S+)?)  ", help_of()):
        for flag, value in re.findall(r"(?m)^  (--\S+)( \S)?", help_of(*command.split())):
            yield f"{command} {flag}{' VALUE' * bool(value)}"
    for name, source in SCRIPTS.items():
        project.write(name, source)
    for line in STATUS_COMMANDS:
        yield f"{line} exits with {project.cli(*line.split(), status=None).returncode}"
    for line in JSON_COMMANDS:
        printed = project.cli(*line.split(), status=None).stdout or "{}"
        yield from (f"{line} prints {path}" for path in key_paths(json.loads(printed)) if path)


def python():
    for name in (*tpulaunch.__all__, "load_ipython_extension"):
        if isinstance(value := getattr(tpulaunch, name), type):
            yield f"{name} is an Exception: {issubclass(value, Exception)}"
            value = vars(value).get("__init__", lambda: None)
        yield f"{name}()"
        for place, each in enumerate(inspect.signature(value).parameters.values()):
            yield f"{name}() takes {each.replace(annotation=each.empty)} at {place}"
    yield from (
        f"detect().{name}"
        for name in tpulaunch.detect().to_dict()
        if hasattr(tpulaunch.detect(), name)
    )


def describe(project):
    return sorted({*command_line(project), *python()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(*describe(Project(Path(folder))), sep="\n")
