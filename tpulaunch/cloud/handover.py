"""Take over the job that a dead client left on a TPU, so that no second one starts beside it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import signal
from collections.abc import Sequence

from tpulaunch.cloud.ledger import Page
from tpulaunch.cloud.resources import Tpu
from tpulaunch.cloud.waiting import Wait
from tpulaunch.errors import LaunchError
from tpulaunch.pod.client import JobPlace, RemoteRun
from tpulaunch.pod.fleet import Fleet
from tpulaunch.pod.ssh import Transport


def _digests(run: RemoteRun) -> dict[str, str]:
    assert run.request.snapshot
    parts = {"command": run.record.read()["command"], "code": run.request.snapshot.manifest}
    return {
        name: hashlib.sha256(json.dumps(part).encode()).hexdigest() for name, part in parts.items()
    }


def note(run: RemoteRun, page: Page, tpu: Tpu) -> None:
    """Call before the job starts."""
    place = run.record.read()["remote"]
    launch = {
        "run": run.record.id,
        "nodes": tpu.ids,
        "job": place["job"],
        "folder": place["folder"],
    }
    page.note(launch={**launch, **_digests(run)})


def take_over(
    run: RemoteRun, page: Page, tpu: Tpu, hosts: Sequence[str], config: str
) -> JobPlace | None:
    """The earlier job, if it is the one that this run asks for."""
    launch = page.read().get("launch")
    if not launch or launch["nodes"] != tpu.ids:
        page.release_run()
        return None
    place, digests = JobPlace(launch["job"], launch["folder"]), _digests(run)
    same_command, same_code = (launch[name] == digests[name] for name in ("command", "code"))
    with contextlib.closing(Fleet(hosts, Transport(config), *place)) as fleet:
        states = _states(fleet)
        going_well = states <= {"running", "succeeded"}
        if going_well and "running" in states and not same_command:
            raise LaunchError(
                f"Run {launch['run']} is still running on {tpu.name}. Repeat its command to take it "
                f"over, or end it with `tpulaunch stop {launch['run']}`."
            )
        if going_well and same_command and (same_code or "running" in states):
            as_sent = "" if same_code else ", with the code that it was sent"
            run.console.say(f"taking over the job of run {launch['run']}{as_sent}")
            page.release_run(keep_launch=True)
            return place
        if "running" in states:  # It was started on only some of the hosts.
            fleet.each(lambda remote: fleet.signal(remote, signal.SIGTERM))
            wait = Wait(run.stop, run.console.say)
            while "running" in _states(fleet):
                wait.pause()
    page.release_run()
    return None


def _states(fleet: Fleet) -> set[str]:
    fleet.each(fleet.check)
    fleet.raise_errors()
    return {remote.ending["state"] if remote.ending else "running" for remote in fleet.remotes}
