"""The commands that print a file for another system to run."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from tpulaunch.cli.run import TARGETS, split_target
from tpulaunch.deploy import jobset as jobsets
from tpulaunch.deploy import startup
from tpulaunch.errors import LaunchError
from tpulaunch.model.hardware import SliceType
from tpulaunch.options.fields import as_flags, chosen, group, option, switch
from tpulaunch.options.groups import JobOptions
from tpulaunch.options.parser import Command
from tpulaunch.options.readers import read_positive, read_text, read_type


# fmt: off
@dataclass(frozen=True)
class JobsetOptions:
    job: JobOptions = group(JobOptions, without=("debug",))
    type: SliceType | None = option(None, read_type, "TYPE", "of each slice, such as v6e-16")
    image: str | None = option(None, read_text, "IMAGE", "with tpulaunch and the script in it")
    slices: int = option(1, read_positive, "N", "how many slices (default 1)")
    name: str | None = option(None, read_text, "NAME", "of the JobSet (default: the script's)")
    secret: str | None = option(None, read_text, "NAME", "take variables from this Secret")
    spot: bool = switch("run on spot nodes")
# fmt: on


def jobset(options: JobsetOptions, operands: list[str]) -> int:
    target, as_module, args = split_target(operands)
    if not options.type or not options.image:
        raise LaunchError("Name both, as in: tpulaunch jobset --type v6e-16 --image IMAGE train.py")
    passed = chosen(options.job)
    # Kubernetes sets the variables and makes the restarts.
    run_flags = as_flags({k: v for k, v in passed.items() if k not in ("env", "max_restarts")})
    run_flags += [f"--env={name}" for name in options.job.env]
    if not options.job.simulate and not options.job.require_tpu:
        run_flags.append("--require-tpu")
    manifest = jobsets.render(
        name=options.name or jobsets.default_name(target),
        kind=options.type,
        slices=options.slices,
        image=options.image,
        command=["tpulaunch", "run", *run_flags, *["-m"] * as_module, target, *args],
        env=options.job.env,
        secret=options.secret,
        spot=options.spot,
        max_restarts=options.job.max_restarts,
        restart_args=options.job.restart_args,
        grace=options.job.grace_after_stop,
    )
    sys.stdout.buffer.write(manifest.encode())
    return 0


def startup_script(options: startup.StartupOptions, operands: list[str]) -> int:
    sys.stdout.write(startup.render(options, *split_target(operands)))
    return 0


COMMANDS = {
    "jobset": Command(JobsetOptions, jobset, "TARGET [ARGS...]", None, TARGETS),
    "startup-script": Command(
        startup.StartupOptions, startup_script, "TARGET [ARGS...]", None, TARGETS
    ),
}
