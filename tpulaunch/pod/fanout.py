"""One launch across many hosts, from the first connection to the last fetched file."""

from __future__ import annotations

import math
import os
import signal
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tpulaunch import flags, network
from tpulaunch.errors import LaunchError
from tpulaunch.job import Pod
from tpulaunch.options import HostOptions, Options, SetupOptions
from tpulaunch.pod.fleet import Fleet, Remote
from tpulaunch.pod.snapshot import Snapshot
from tpulaunch.pod.ssh import SSH_FAILED, Disconnected
from tpulaunch.ranges import name_all
from tpulaunch.supervise.console import Console
from tpulaunch.supervise.outcome import HOST_LOST
from tpulaunch.supervise.stopping import StopRequests

Ending = dict[str, Any]  # A record's outcome, with its `report`.

_TICK = 0.02
_PROGRESS_EVERY = 0.5
_PATIENCE_WITH_NO_HOST, _PATIENCE_WHEN_STOPPING = 600.0, 20.0
_GONE = {"state": "failed", "status": HOST_LOST, "report": "the hosts are gone"}


@dataclass(frozen=True)
class Request:
    target: str
    as_module: bool
    args: Sequence[str]
    options: Options
    snapshot: Snapshot | None  # None for a rehearsal, which runs in place.
    restarted: bool = False  # After a preemption.


class Fanout:
    def __init__(self, fleet: Fleet, console: Console, stop: StopRequests) -> None:
        self._fleet, self._console, self._stop = fleet, console, stop
        self._steps: deque[tuple[str, int]] = deque()
        self._give_up_at = math.inf
        self.has_started = False

    def give_up(self, after: float) -> None:
        """The hosts are going for good. Those that still answer get that long to checkpoint."""
        self._give_up_at = time.monotonic() + after
        if self.has_started:
            self._signal_all(signal.SIGTERM)
        else:
            self._fleet.cancelled.set()

    @property
    def notice(self) -> str | None:
        """The `preemption` or `maintenance` that Google has announced to any host."""
        notices = ((remote.ending or {}).get("notice") for remote in self._fleet.remotes)
        return max(filter(None, notices), default=None)

    @property
    def is_doomed(self) -> bool:
        return self._give_up_at < math.inf or self.notice == "preemption"

    @property
    def all_reported(self) -> bool:
        return all(r.ending and r.ending["state"] != "lost" for r in self._fleet.remotes)

    def launch(self, request: Request) -> Ending:
        fleet, options = self._fleet, request.options
        wishes = {"setup": flags.chosen(options, SetupOptions), "env": dict(options.env)}
        threads = fleet.in_background(
            lambda remote: fleet.set_up(remote, request.snapshot, wishes, self._note_step)
        )
        shown_at = time.monotonic()
        while any(thread.is_alive() for thread in threads):
            self._stop.poll()
            if self._stop.signal:
                return {"state": "interrupted", "status": 128 + self._stop.signal}
            if self.is_doomed:
                return dict(_GONE)
            if time.monotonic() - shown_at > _PROGRESS_EVERY:
                shown_at = time.monotonic()
                self._show_steps()
            time.sleep(_TICK)
        if request.snapshot:
            self._show_steps()
        fleet.raise_errors()
        if self.is_doomed:
            return dict(_GONE)

        spec = self._spec(request)
        fleet.each(lambda remote: fleet.start(remote, spec(remote)))
        if any(remote.error for remote in fleet.remotes):
            fleet.each(lambda remote: fleet.signal(remote, signal.SIGTERM))
            fleet.raise_errors()
        return self.watch()

    def _note_step(self, remote: Remote, step: str) -> None:
        self._steps.append((step, remote.index))

    def _show_steps(self) -> None:
        """Hosts that reached the same step since the last look share a line."""
        hosts = defaultdict(list)
        while self._steps:
            step, index = self._steps.popleft()
            hosts[step].append(index)
        for step in sorted(hosts, key=lambda step: step == "ready"):
            self._console.mention(f"{name_all('host', hosts[step])}: {step}")

    def _spec(self, request: Request) -> Callable[[Remote], dict[str, Any]]:
        remotes, token = self._fleet.remotes, os.urandom(16).hex()
        names = [remote.address or "127.0.0.1" for remote in remotes]
        # These ports serve hosts that form no TPU slice. A slice's own are fixed, for firewalls.
        first = 20_000 + int.from_bytes(os.urandom(2), "big") % 10_000
        ports = (
            (first, first + 1) if request.snapshot else (network.free_port(), network.free_port())
        )
        common = {
            "target": request.target,
            "as_module": request.as_module,
            "args": list(request.args),
            "options": flags.chosen(request.options, HostOptions),
            "token": token,
            "restarted": request.restarted,
            "tied": request.snapshot is None,
            "on_cloud": bool(request.options.tpu),
        }
        return lambda remote: {
            **common,
            "pod": asdict(Pod(len(names), remote.index, names, *ports)),
        }

    def watch(self, detach_on_signal: bool = False) -> Ending:
        """Show the job's output until it ends. The state is `detached` if it has not."""
        fleet, stop, self.has_started = self._fleet, self._stop, True
        fleet.in_background(lambda remote: fleet.follow(remote, self._console))
        stopped_the_rest, cut_off = False, set[int]()
        while not (ending := self._ending()):
            stop.poll()
            while not stop.inbox.empty():
                number = stop.inbox.get()["signal"]
                # A closed terminal is a closed laptop, and the job outlives that.
                if detach_on_signal or number == signal.SIGHUP:
                    return {"state": "detached", "status": 128 + number}
                self._signal_all(number)
            if not stopped_the_rest and any(self._needs_stopping(r) for r in fleet.remotes):
                stopped_the_rest = True
                self._signal_all(signal.SIGTERM)
            if newly := [r for r in fleet.remotes if r.cut_off_at and r.index not in cut_off]:
                self._console.say(f"lost the connection to {fleet.name(newly)}; trying again")
            cut_off = {remote.index for remote in fleet.remotes if remote.cut_off_at}
            time.sleep(_TICK)
        return ending

    def _signal_all(self, number: int) -> None:
        self._fleet.in_background(lambda remote: self._fleet.signal(remote, number))

    @staticmethod
    def _needs_stopping(remote: Remote) -> bool:
        """Hosts that have met stop each other. Otherwise that falls to the client."""
        ending = remote.ending
        return bool(ending and ending["state"] != "succeeded" and not ending.get("agreed"))

    def _ending(self) -> Ending | None:
        remotes, now = self._fleet.remotes, time.monotonic()
        open_ended = [remote for remote in remotes if not remote.ending and not remote.error]
        reachable = not all(remote.cut_off_at for remote in open_ended)
        if open_ended and self.is_doomed and (not reachable or now > self._give_up_at):
            return dict(_GONE)
        ended = [remote for remote in remotes if remote.ending]
        if ended and len(open_ended) <= max(map(_hosts_lost, ended)):
            return verdict(remotes)  # ssh would take far longer to notice.
        if reachable:
            return None
        decided = any(
            r.ending and (r.ending.get("agreed") or r.ending["status"] != 0) for r in ended
        )
        waited = now - max((remote.cut_off_at or 0 for remote in open_ended), default=0)
        if decided and waited > 3:
            return verdict(remotes)
        patience = _PATIENCE_WHEN_STOPPING if self._stop.signal else _PATIENCE_WITH_NO_HOST
        if not open_ended:
            self._fleet.raise_errors()
        if waited > patience or self._stop.insisted:
            return {"state": "detached", "status": SSH_FAILED}
        return None

    def fetch(self, paths: Sequence[str], into: Path, required: bool = False) -> bool:
        """Whether all that the hosts have of these paths is here; if `required`, they have some."""
        complete = found_all = True
        for path in paths:
            outside = os.path.isabs(path) or path.startswith("~") or ".." in Path(path).parts
            local, seen, found = into / (Path(path).name if outside else path), set[Path](), False
            for remote in self._fleet.remotes:
                try:
                    found |= self._fleet.download(remote, "fetch", local, seen, path=path)
                except (LaunchError, Disconnected, OSError) as error:
                    complete = False
                    self._console.say(f"cannot fetch {path} from {Fleet.name([remote])}: {error}")
            if found:
                self._console.mention(f"fetched {path} into {local}")
            elif complete:
                self._console.say(f"warning: --fetch {path}: no host has it")
            found_all &= found
        return complete and (found_all or not required)

    def save_rank_logs(self, into: Path) -> bool:
        fleet = self._fleet
        fleet.each(lambda remote: fleet.download(remote, "rank_logs", into, set()))
        if failed := [remote for remote in fleet.remotes if remote.error]:
            self._console.say(f"cannot fetch the logs of {fleet.name(failed)}: {failed[0].error}")
        return not failed


def _hosts_lost(remote: Remote) -> int:
    failures = (remote.ending or {}).get("failures", [])
    return sum(each["status"] == HOST_LOST and not each["host"] for each in failures)


def verdict(remotes: Sequence[Remote]) -> Ending:
    """The job's ending, from those of its hosts."""
    ended = sorted((r for r in remotes if r.ending), key=lambda remote: remote.ended_at)
    endings = [(remote, remote.ending or {}) for remote in ended]
    if refusing := [(r, e) for r, e in endings if e["state"] == "refused"]:
        alike = [remote for remote, each in refusing if each["report"] == refusing[0][1]["report"]]
        return {**refusing[0][1], "report": f"{Fleet.name(alike)}: {refusing[0][1]['report']}"}
    for _, ending in endings:
        if ending.get("agreed") and ending.get("leads") and ending["state"] != "interrupted":
            return ending
    for remote, ending in endings:
        if ending["state"] == "lost":
            report = f"{Fleet.name([remote])} was lost: {ending['report']}"
            return {"state": "failed", "status": HOST_LOST, "report": report}
    return min((e for _, e in endings), key=lambda e: (e["state"] != "failed", not e["status"]))
