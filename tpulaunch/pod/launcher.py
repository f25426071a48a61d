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
from tpulaunch.pod.member import peers_of
from tpulaunch.pod.spool import Spool
from tpulaunch.supervise.console import Screen
from tpulaunch.supervise.outcome import REFUSED
from tpulaunch.supervise.run import Run


def main() -> None:
    spec = frames.read(sys.stdin.buffer)
    spool = Spool(os.environ, spec["job"])
    threading.Thread(target=_obey, args=(spool, spec["tied"]), daemon=True).start()
    guest = Guest(os.environ) if spec["on_cloud"] else None
    try:
        ending = _run(spec, spool, guest)
    except LaunchError as error:
        ending = {"state": "refused", "status": REFUSED, "report": str(error)}
    if guest:
        guest.publish(ending["state"])
    spool.end({**ending, "notice": guest and guest.notice})
    os._exit(0)


def _run(spec: dict[str, Any], spool: Spool, guest: Guest | None) -> dict[str, Any]:
    options, environ, group = build(Options, spec["options"]), dict(os.environ), Pod(**spec["pod"])
    found = script.read(
        spec["target"], spec["args"], pipeline.working_folder(), spec["as_module"], sys.path
    )
    host, plan = pipeline.prepare(found, options, environ, group)
    pipeline.refuse_if_doomed(host, plan)
    run = Run(plan, options, host.frameworks, environ, prints_report=False)
    if run.record:
        (spool.folder / "record").write_text(run.record.id)

    def sink(stream: str, data: bytes) -> None:
        spool.append(stream, run.redact_bytes(data))

    pod = plan.job.pod or group
    screen = Screen(
        functools.partial(sink, "stdout"),
        functools.partial(sink, "stderr"),
        interactive=False,
        speaks=pod.index == 0,
    )
    peers = peers_of(plan.job, options, host.frameworks, spec["token"])
    if guest:
        guest.publish("running")
        guest.watch(lambda: run.stop.request(signal.SIGTERM))
    outcome = run.execute(screen, peers=peers)
    return {
        **run.redact_data(outcome.to_dict()),
        "report": run.report(outcome) if outcome.failures else "",
        "agreed": bool(plan.job.pod and options.join_timeout),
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
