"""Take over the job that a dead client left on a TPU, so that no second one starts beside it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import signal
from collections.abc import Sequence

from tpulaunch.cloud.ledger import LedgerEntry
from tpulaunch.cloud.provider import Provider
from tpulaunch.cloud.resources import Tpu
from tpulaunch.errors import LaunchError
from tpulaunch.model.outcome import State
from tpulaunch.remote.hosts import HostGroup
from tpulaunch.remote.run import JobPlace, RemoteRun
from tpulaunch.remote.ssh import Transport

_RUNNING = None  # A host with no outcome yet.


def _digests(run: RemoteRun) -> dict[str, str]:
    assert run.request.snapshot
    parts = {"command": run.record.read()["command"], "code": run.request.snapshot.manifest}
    return {
        name: hashlib.sha256(json.dumps(part).encode()).hexdigest() for name, part in parts.items()
    }


def note(run: RemoteRun, entry: LedgerEntry, tpu: Tpu) -> None:
    """Call before the job starts."""
    place = run.record.read()["remote"]
    launch = {
        "run": run.record.id,
        "nodes": tpu.ids,
        "job": place["job"],
        "folder": place["folder"],
    }
    entry.note(launch={**launch, **_digests(run)})


def take_over(
    run: RemoteRun, provider: Provider, tpu: Tpu, hosts: Sequence[str], config: str
) -> JobPlace | None:
    """The earlier job, if it is the one that this run asks for."""
    entry = provider.entry
    launch = entry.read().get("launch")
    if not launch or launch["nodes"] != tpu.ids:
        entry.release_run()
        return None
    place, digests = JobPlace(launch["job"], launch["folder"]), _digests(run)
    same_command, same_code = (launch[name] == digests[name] for name in ("command", "code"))
    with contextlib.closing(HostGroup(hosts, Transport(config), *place)) as group:
        states = _states(group)
        going_well = states <= {_RUNNING, State.SUCCEEDED}
        if going_well and _RUNNING in states and not same_command:
            raise LaunchError(
                f"Run {launch['run']} is still running on {tpu.name}. Repeat its command to take it "
                f"over, or end it with `tpulaunch stop {launch['run']}`."
            )
        if going_well and same_command and (same_code or _RUNNING in states):
            as_sent = "" if same_code else ", with the code that it was sent"
            run.console.say(f"taking over the job of run {launch['run']}{as_sent}")
            entry.release_run(keep_launch=True)
            return place
        if _RUNNING in states:  # It was started on only some of the hosts.
            group.each(lambda remote: group.signal(remote, signal.SIGTERM))
            wait = provider.wait()
            while _RUNNING in _states(group):
                wait.pause()
    entry.release_run()
    return None


def _states(group: HostGroup) -> set[State | None]:
    group.each(group.check)
    group.raise_errors()
    return {remote.ending.outcome.state if remote.ending else _RUNNING for remote in group.remotes}
