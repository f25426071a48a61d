"""A run whose job is on other hosts: its record, and how to find the job again from that."""

from __future__ import annotations

import contextlib
import os
import shlex
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tpulaunch import __version__, flags
from tpulaunch.errors import LaunchError
from tpulaunch.options import HostOptions
from tpulaunch.pod.fanout import Ending, Fanout, Request, verdict
from tpulaunch.pod.fleet import Fleet, Unreachable
from tpulaunch.pod.ssh import SSH_FAILED, Rehearsal, Transport
from tpulaunch.redact import Redactor, redact_args
from tpulaunch.supervise import records, storage
from tpulaunch.supervise.console import Console, Screen
from tpulaunch.supervise.logfile import LogFile
from tpulaunch.supervise.outcome import REFUSED
from tpulaunch.supervise.records import Record
from tpulaunch.supervise.stopping import StopRequests


class JobPlace(NamedTuple):
    """The names of a job and of its folder, on the hosts."""

    job: str
    folder: str


class RemoteRun:
    def __init__(self, request: Request, environ: Mapping[str, str]) -> None:
        self.request, self._runs = request, storage.runs_folder(environ)
        restart_args = request.options.restart_args
        self._redactor = Redactor(
            {**environ, **request.options.env}, [*request.args, *restart_args]
        )
        options = {**flags.chosen(request.options, HostOptions), "env": list(request.options.env)}
        if restart_args:
            options["on_restart"] = shlex.join(redact_args(restart_args))
        fields = {
            "command": [*["-m"] * request.as_module, request.target, *redact_args(request.args)],
            "cwd": os.getcwd(),
            "host": socket.gethostname(),
            "versions": {"tpulaunch": __version__},
            "plan": {"options": options},
        }
        try:
            self._writer = records.RecordWriter(self._runs, self._redactor.data(fields))
        except OSError as error:
            raise LaunchError(
                f"Cannot keep a record in {self._runs}: {error.strerror}. Without one the job "
                "could not be found again. Set TPULAUNCH_HOME to a folder that can be written."
            ) from None
        self.record = self._writer.record
        self.stop = StopRequests(self.record.stop_was_asked)
        self._launches = 0

    @property
    def identity(self) -> str:
        return f"pid {os.getpid()} on {socket.gethostname()}"

    def execute(self, screen: Screen, job: Callable[[RemoteRun], Ending]) -> int:
        """`job` calls `on_hosts`, once or, in the cloud, for each slice that it gets."""
        transcript = LogFile(self.record.transcript, self._redactor.secrets)
        self.console = Console(screen, transcript, self.request.options.quiet)
        try:
            with self.stop.listening():
                self._writer.update(pid=os.getpid())
                try:
                    ending = job(self)
                except LaunchError as error:
                    ending = refusal(error)
                self._conclude(ending)
        finally:
            self.console.close(patience=1.0 if self.stop.signal else None)
            self._writer.close()
        return int(ending["status"])

    def report(self, ending: Ending) -> None:
        """Once, however often it is called."""
        if report := self._redactor.text(ending.pop("report", "")):
            self.console.say(f"error: {report}" if ending["state"] == "refused" else report)

    def _conclude(self, ending: Ending) -> None:
        if ending["state"] == "detached":
            self.console.say(
                f"the job may still be running. `tpulaunch logs --follow {self.record.id}` finds it "
                "again, and `tpulaunch stop` ends it."
            )
            return
        self.report(ending)
        self._writer.update(outcome=self._redactor.data(as_outcome(ending)))
        records.prune(self._runs)

    @contextlib.contextmanager
    def on_hosts(
        self, hosts: Sequence[str], transport: Transport, earlier: JobPlace | None = None
    ) -> Iterator[Fanout]:
        self._launches += 1
        snapshot = self.request.snapshot
        new = JobPlace(
            f"{self.record.id}-{self._launches}", snapshot.name if snapshot else os.getcwd()
        )
        place = {"hosts": list(hosts), "ssh_config": transport.config, **(earlier or new)._asdict()}
        self._writer.update(**{"remote" if snapshot else "rehearsal": place})
        with contextlib.closing(_fleet(place, transport)) as fleet:
            yield Fanout(fleet, self.console, self.stop)

    def leave_hosts(self) -> None:
        """They are gone, or about to go, so `ps` and `logs` must not ask them."""
        self._writer.update(remote=None)

    def launch_on(self, hosts: Sequence[str], transport: Transport) -> Ending:
        with self.on_hosts(hosts, transport) as fanout:
            ending = fanout.launch(self.request)
            if fanout.has_started and ending["state"] not in ("detached", "refused"):
                fetched = fanout.fetch(self.request.options.fetch, Path.cwd())
                ending["status"] = ending["status"] or (0 if fetched else SSH_FAILED)
        return ending


def refusal(error: LaunchError) -> Ending:
    status = SSH_FAILED if isinstance(error, Unreachable) else REFUSED
    return {"state": "refused", "status": status, "report": str(error)}


def as_outcome(ending: Ending) -> dict[str, Any]:
    return {
        "state": "failed" if ending["state"] == "refused" else ending["state"],
        "status": ending["status"],
        "failures": ending.get("failures", []),
        "findings": ending.get("findings", []),
        "ended": records.timestamp(),
    }


def _fleet(place: Mapping[str, Any], transport: Transport) -> Fleet:
    return Fleet(place["hosts"], transport, place["job"], place["folder"])


def rehearsal_of(record: Record) -> Rehearsal:
    return Rehearsal(record.folder / "hosts")


@contextlib.contextmanager
def reconnect(record: Record) -> Iterator[Fleet]:
    run = record.read()
    place = run.get("remote") or run["rehearsal"]
    transport = Transport(place["ssh_config"]) if run.get("remote") else rehearsal_of(record)
    with contextlib.closing(_fleet(place, transport)) as fleet:
        yield fleet


def ask_hosts(record: Record, fleet: Fleet) -> str:
    """The state of a job that has lost its client. Once it has ended, the record says how."""
    fleet.each(fleet.check)
    reached = [remote for remote in fleet.remotes if not remote.error]
    if not reached:
        return "unreachable"
    if not all(remote.ending for remote in reached):
        return "running"
    ending = verdict(reached)
    if len(reached) < len(fleet.remotes) and not ending.get("agreed"):
        return "unreachable"
    record.amend(outcome=as_outcome(ending), transcript_incomplete=True)
    return str(as_outcome(ending)["state"])


@contextlib.contextmanager
def rank_logs(record: Record) -> Iterator[Path]:
    """A folder that holds the hosts' `attempt-*/rank-*.log` for a while."""
    with reconnect(record) as fleet, tempfile.TemporaryDirectory() as folder:
        fleet.each(lambda remote: fleet.download(remote, "rank_logs", Path(folder), set()))
        fleet.raise_errors()
        yield Path(folder)
