"""`--detach`."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Sequence

from tpulaunch.options.groups import RunOptions
from tpulaunch.supervise.console import Screen


def detach(
    run_id: str, options: RunOptions, warnings: Sequence[str], execute: Callable[[Screen], int]
) -> int:
    sys.stdout.flush()
    if child := os.fork():
        os.waitpid(child, 0)
        hint = [] if options.job.quiet else [f"follow it with `tpulaunch logs --follow {run_id}`"]
        for line in (*warnings, *hint):
            print(f"tpulaunch: {line}", file=sys.stderr)
        print(json.dumps({"id": run_id}) if options.json else run_id)
        return 0

    os.setsid()
    with open(os.devnull, "r+") as nothing:
        for fd in (0, 1, 2):
            os.dup2(nothing.fileno(), fd)
    if os.fork():  # With a second fork it leads no session, and can never gain a terminal.
        os._exit(0)
    os._exit(execute(Screen(lambda _: None, interactive=False)))
