"""The commands that print a file for another system to run."""

from __future__ import annotations

import sys

from tpulaunch.cli.run import TARGETS, split_target
from tpulaunch.deploy import jobset as jobsets
from tpulaunch.deploy import startup
from tpulaunch.options.parser import Command


def jobset(options: jobsets.JobsetOptions, operands: list[str]) -> int:
    manifest = jobsets.render(options, *split_target(operands))
    for warning in jobsets.warnings(options):
        print(f"tpulaunch: warning: {warning}", file=sys.stderr)
    sys.stdout.buffer.write(manifest.encode())
    return 0


def startup_script(options: startup.StartupOptions, operands: list[str]) -> int:
    sys.stdout.write(startup.render(options, *split_target(operands)))
    return 0


COMMANDS = {
    "jobset": Command(jobsets.JobsetOptions, jobset, "TARGET [ARGS...]", None, TARGETS),
    "startup-script": Command(
        startup.StartupOptions, startup_script, "TARGET [ARGS...]", None, TARGETS
    ),
}
