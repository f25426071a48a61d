"""A fan-out's `tpulaunch run` on one host, which lives on if the connection drops."""

from __future__ import annotations

import functools
import os
import select
import signal
import sys
import threading
from dataclasses import replace
from typing import Any

from tpulaunch import pipeline, script
from tpulaunch.errors import LaunchError
from tpulaunch.host.guest import Guest
from tpulaunch.model.job import Pod
from tpulaunch.model.outcome import Outcome
from tpulaunch.options.fields import build
from tpulaunch.options.groups import JobOptions
from tpulaunch.remote import frames
from tpulaunch.remote.endings import HostEnding
from tpulaunch.remote.job_store import JobStore
from tpulaunch.supervise.console import Screen


def main() -> None:
    spec = frames.read(sys.stdin.buffer)
    job_store = JobStore(os.environ, spec["job"])
    threading.Thread(target=_obey, args=(job_store, spec["tied"]), daemon=True).start()
    guest = Guest(os.environ) if spec["on_cloud"] else None
    try:
        folder, group = pipeline.working_folder(), Pod(**spec["pod"])
        found = script.read(spec["target"], spec["args"], folder, spec["as_module"], sys.path)
        with pipeline.prepare(found, build(JobOptions, spec["options"]), group) as launch:
            ending = _run(launch, group, spec, job_store, guest)
    except LaunchError as error:
        ending = HostEnding(Outcome.refused(error))
    if guest:
        guest.publish(ending.outcome.state.value)
    job_store.end(replace(ending, notice=guest.notice if guest else None).to_dict())
    os._exit(0)


def _run(
    launch: pipeline.Launch,
    group: Pod,
    spec: dict[str, Any],
    job_store: JobStore,
    guest: Guest | None,
) -> HostEnding:
    run = launch.open_run(prints_report=False, token=spec["token"], restarted=spec["restarted"])
    if run.record:
        (job_store.folder / "record").write_text(run.record.id)

    def sink(stream: str, data: bytes) -> None:
        job_store.append(stream, run.redact_bytes(data))

    pod = launch.plan.job.pod or group
    screen = Screen(
        functools.partial(sink, "stdout"),
        functools.partial(sink, "stderr"),
        interactive=False,
        speaks=pod.index == 0,
        events=functools.partial(sink, "events"),
    )
    if guest:
        guest.publish("running")
        guest.watch(lambda: run.stop.request(signal.SIGTERM))
    outcome = run.execute(screen)
    redacted = Outcome.from_dict(run.redact_data(outcome.to_dict()))
    report = run.report(outcome) if outcome.failures else ""
    agreed = bool(launch.plan.job.pod and launch.options.join_timeout)
    return HostEnding(replace(redacted, report=report), agreed, leads=pod.index == 0)


def _obey(job_store: JobStore, tied: bool) -> None:
    """Pass on the client's signals. A rehearsal also ends with its client, as any local job does."""
    obeyed = 0
    while True:
        if select.select([sys.stdin] if tied else [], [], [], 0.05)[0]:
            os._exit(1)
        for number in job_store.signals()[obeyed:]:
            obeyed += 1
            os.kill(os.getpid(), number)
