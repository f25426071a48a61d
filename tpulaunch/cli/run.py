"""`tpulaunch run`."""

from __future__ import annotations

import json
import os
import sys

from tpulaunch import pipeline, script
from tpulaunch.cli.command import Command
from tpulaunch.errors import LaunchError
from tpulaunch.options import Options
from tpulaunch.plan import Plan
from tpulaunch.redact import Redactor
from tpulaunch.supervise.console import Screen
from tpulaunch.supervise.run import Run

TARGETS = "TARGET is path.py, path.py:func, pkg.mod:func or -m pkg.mod. ARGS reach it unchanged."


def read_script(operands: list[str]) -> script.Script:
    as_module = bool(operands) and operands[0].startswith("-m")
    if as_module:
        operands = [*filter(None, [operands[0][2:]]), *operands[1:]]
    if not operands:
        raise LaunchError(f"Name what to run, as in `tpulaunch run train.py`. {TARGETS}")
    target, *args = operands
    if target in ("python", "python3") and not os.path.exists(target):
        raise LaunchError(f"Leave out `{target}`: tpulaunch starts Python itself.")
    return script.read(target, args, pipeline.working_folder(), as_module)


def run(options: Options, operands: list[str]) -> int:
    if options.json and not (options.dry_run or options.detach):
        raise LaunchError("--json goes with --dry-run or --detach: stdout belongs to the job.")
    environ = dict(os.environ)
    host, plan = pipeline.prepare(read_script(operands), options, environ)
    if options.dry_run:
        hide = Redactor({**environ, **plan.environ}, plan.job.args)
        print(json.dumps(hide.data(plan.to_dict()), indent=2) if options.json else plan.describe())
        return 0

    pipeline.refuse_if_doomed(host, plan)
    job = Run(plan, options, host.frameworks, environ)
    if options.detach:
        return _detach(job, plan, options)
    return job.execute(Screen.of_this_process()).status


def _detach(job: Run, plan: Plan, options: Options) -> int:
    if not job.record:
        raise LaunchError(f"--detach needs a record. {job.unrecorded}")
    run_id = job.record.id
    sys.stdout.flush()
    if child := os.fork():
        os.waitpid(child, 0)
        for notice in plan.notices:
            print(f"tpulaunch: {notice}", file=sys.stderr)
        if not options.quiet:
            print(f"tpulaunch: {plan.headline}", file=sys.stderr)
            print(f"tpulaunch: follow it with `tpulaunch logs --follow {run_id}`", file=sys.stderr)
        print(json.dumps({"id": run_id}) if options.json else run_id)
        return 0

    os.setsid()
    with open(os.devnull, "r+") as nothing:
        for fd in (0, 1, 2):
            os.dup2(nothing.fileno(), fd)
    if os.fork():  # With a second fork it leads no session, and can never gain a terminal.
        os._exit(0)
    os._exit(job.execute(Screen(lambda _: None, interactive=False)).status)


COMMANDS = {"run": Command(Options, run, "TARGET [ARGS...]", None, TARGETS)}
