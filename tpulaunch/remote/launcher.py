"""A fan-out's `tpulaunch run` on one host, which lives on if the connection drops."""

from __future__ import annotations

import contextlib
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
from tpulaunch.host.guest import Guest, is_on_compute_engine
from tpulaunch.model.job import Pod
from tpulaunch.model.outcome import Outcome
from tpulaunch.options.fields import build
from tpulaunch.options.groups import JobOptions
from tpulaunch.remote import frames
from tpulaunch.remote.endings import HostEnding
from tpulaunch.remote.job_store import JobStore
from tpulaunch.supervise.console import Screen
from tpulaunch.supervise.stopping import StopRequests


def main() -> None:
    spec = frames.read(sys.stdin.buffer)
    job_store = JobStore(os.environ, spec["job"])
    if spec["tied"]:
        threading.Thread(target=_end_with_the_client, daemon=True).start()
    watches = spec["on_cloud"] or (not spec["tied"] and is_on_compute_engine(os.environ))
    guest = Guest(os.environ, publishes=spec["on_cloud"]) if watches else None
    try:
        folder, group = pipeline.working_folder(), Pod(**spec["pod"])
        options, target, args = build(JobOptions, spec["options"]), spec["target"], spec["args"]
        found = script.read(target, args, folder, spec["as_module"], sys.path, options.engine)
        with pipeline.prepare(found, options, group) as launch:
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
    threading.Thread(target=_obey, args=(job_store, run.stop), daemon=True).start()
    if run.record:
        with contextlib.suppress(OSError):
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
        guest.watch(functools.partial(_heed, guest, job_store, run.stop))
    outcome = run.execute(screen)
    redacted = Outcome.from_dict(run.redact_data(outcome.to_dict()))
    report = run.report(outcome) if outcome.failures else ""
    agreed = bool(launch.plan.job.pod and launch.options.join_timeout)
    return HostEnding(replace(redacted, report=report), agreed, leads=pod.index == 0)


def _heed(guest: Guest, job_store: JobStore, stop: StopRequests) -> None:
    job_store.append("notice", str(guest.notice).encode())  # The VM may not last until the end.
    stop.request(signal.SIGTERM)


def _obey(job_store: JobStore, stop: StopRequests) -> None:
    signals = job_store.open_signals()
    while True:
        stop.request(os.read(signals, 1)[0])


def _end_with_the_client() -> None:
    """A rehearsal does, as any local job."""
    select.select([sys.stdin], [], [])
    os._exit(1)
