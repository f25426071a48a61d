"""A fan-out's `tpulaunch run` on one host, which lives on if the connection drops."""

from __future__ import annotations

import functools
import os
import select
import signal
import sys
import threading
from typing import Any

from tpulaunch import pipeline, script
from tpulaunch.errors import LaunchError
from tpulaunch.flags import build
from tpulaunch.host.guest import Guest
from tpulaunch.job import Pod
from tpulaunch.options import Options
from tpulaunch.pod import frames
from tpulaunch.pod.spool import Spool
from tpulaunch.supervise.console import Screen
from tpulaunch.supervise.outcome import REFUSED


def main() -> None:
    spec = frames.read(sys.stdin.buffer)
    spool = Spool(os.environ, spec["job"])
    threading.Thread(target=_obey, args=(spool, spec["tied"]), daemon=True).start()
    guest = Guest(os.environ) if spec["on_cloud"] else None
    try:
        folder, group = pipeline.working_folder(), Pod(**spec["pod"])
        found = script.read(spec["target"], spec["args"], folder, spec["as_module"], sys.path)
        with pipeline.prepare(found, build(Options, spec["options"]), group) as launch:
            ending = _run(launch, group, spec, spool, guest)
    except LaunchError as error:
        ending = {"state": "refused", "status": REFUSED, "report": str(error)}
    if guest:
        guest.publish(ending["state"])
    spool.end({**ending, "notice": guest and guest.notice})
    os._exit(0)


def _run(
    launch: pipeline.Launch, group: Pod, spec: dict[str, Any], spool: Spool, guest: Guest | None
) -> dict[str, Any]:
    run = launch.open_run(prints_report=False, token=spec["token"], restarted=spec["restarted"])
    if run.record:
        (spool.folder / "record").write_text(run.record.id)

    def sink(stream: str, data: bytes) -> None:
        spool.append(stream, run.redact_bytes(data))

    pod = launch.plan.job.pod or group
    screen = Screen(
        functools.partial(sink, "stdout"),
        functools.partial(sink, "stderr"),
        interactive=False,
        speaks=pod.index == 0,
    )
    if guest:
        guest.publish("running")
        guest.watch(lambda: run.stop.request(signal.SIGTERM))
    outcome = run.execute(screen)
    return {
        **run.redact_data(outcome.to_dict()),
        "report": run.report(outcome) if outcome.failures else "",
        "agreed": bool(launch.plan.job.pod and launch.options.join_timeout),
        "leads": pod.index == 0,
    }


def _obey(spool: Spool, tied: bool) -> None:
    """Pass on the client's signals. A rehearsal also ends with its client, as any local job does."""
    obeyed = 0
    while True:
        if select.select([sys.stdin] if tied else [], [], [], 0.05)[0]:
            os._exit(1)
        for number in spool.signals()[obeyed:]:
            obeyed += 1
            os.kill(os.getpid(), number)
