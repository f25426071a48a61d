"""One start of the job: watch it until it ends, fails, hangs or is told to stop."""

from __future__ import annotations

import math
import os
import queue
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tpulaunch.job import Job
from tpulaunch.options import HostOptions
from tpulaunch.ranges import count
from tpulaunch.supervise import memory
from tpulaunch.supervise.console import Console
from tpulaunch.supervise.outcome import HUNG, Outcome, describe_death, signal_name
from tpulaunch.supervise.output import Outputs
from tpulaunch.supervise.peers import Peers
from tpulaunch.supervise.roster import Incident, Process, Roster
from tpulaunch.supervise.stopping import StopRequests
from tpulaunch.supervise.tree import Tree
from tpulaunch.supervise.weights import InitialWeights
from tpulaunch.worker.channel import Message

_TICK = 0.05


@dataclass(frozen=True)
class Timing:
    """All in seconds."""

    grace: float = 30.0
    hang_timeout: float = 0.0
    long_silence: float = 300.0
    startup_silence: float = 120.0  # Imports and the runtime's start print nothing.
    # After a failure: how long to listen for others like it, at least and at most.
    settle: float = 0.4
    longest_settle: float = 1.0
    # The others are probably stuck in a collective, so they get more only if it is asked for.
    grace_after_failure: float = 1.0
    lone_exit: float = 10.0  # A job's only process may run its exit handlers.

    @classmethod
    def of(cls, options: HostOptions) -> Timing:
        if (grace := options.grace) is None:
            return cls(options.grace_after_stop, options.hang_timeout)
        return cls(grace, options.hang_timeout, grace_after_failure=grace, lone_exit=grace)


class Attempt:
    def __init__(
        self,
        job: Job,
        environ: Mapping[str, str],
        timing: Timing,
        console: Console,
        outputs: Outputs,
        stop: StopRequests,
        peers: Peers,
    ) -> None:
        self._peers = peers
        self._job, self._timing, self._console = job, timing, console
        self._outputs, self._stop = outputs, stop
        self._oom_kills = memory.oom_kills()
        self._tree = Tree(job, environ, stop.inbox, console.screen.interactive)
        self._roster = Roster(job, outputs, self._tree.streams)
        self._incidents: list[Incident] = []
        self._results: dict[int, int] = {}
        self._weights = InitialWeights()
        self._active_at = time.monotonic()
        self._terminate_at = math.inf
        self._kill_at = math.inf  # Finite once the job has been told to stop.
        self._interrupted = False
        self._mentioned_silence = job.debug  # A debugger is silent as it waits.
        self._driver_gave_up = False
        self._importing = ""

    def run(self) -> Outcome:
        try:
            while not self._is_over():
                self._step()
            self._check_ranks_started()
        finally:
            self._tree.end()
            self._roster.release_finished(regardless=True)
            self._collect_late_streams()
            self._outputs.drain(hurry=lambda: self._stop.signal is not None)
        failures = [incident.to_failure() for incident in self._incidents]
        self._outputs.close()
        if not failures and not self._interrupted:
            return Outcome("succeeded", 0, results=self._results)
        for fd in self._results.values():
            os.close(fd)
        if self._interrupted:
            return Outcome("interrupted", 128 + (self._stop.signal or 0))
        return Outcome.of(failures)

    @property
    def _stopping(self) -> bool:
        return self._kill_at < math.inf

    def _is_over(self) -> bool:
        if time.monotonic() >= self._kill_at:
            return True
        driver = self._roster.driver
        winding_down = self._stopping or self._incidents or (driver and not driver.alive)
        return bool(winding_down) and not self._roster.working() and self._stop.inbox.empty()

    def _step(self) -> None:
        try:
            message = self._stop.inbox.get(timeout=_TICK)
        except queue.Empty:
            self._check_quietly()
        else:
            self._active_at = time.monotonic()
            self._handlers()[message["event"]](message)
            self._roster.release_finished()
        if time.monotonic() >= self._terminate_at and not self._stopping:
            self._signal_all(signal.SIGTERM, self._grace_after_failure())

    def _handlers(self) -> Mapping[str, Callable[[Message], None]]:
        return {
            "forked": self._on_fork,
            "process": self._roster.on_process,
            "rank": self._roster.on_rank,
            "importing": self._on_importing,
            "finished": self._roster.on_finish,
            "notice": lambda message: self._console.say_once(message["text"], message["topic"]),
            "weights": self._on_weights,
            "batch-size": self._on_batch_size,
            "unpatched": lambda message: self._fail_by_own_fault(message["what"]),
            "result": lambda message: self._results.update({message["rank"]: message["fds"][0]}),
            "failed": self._on_failure,
            "exited": self._on_exit,
            "abandoned": self._on_abandoned,
            "nursery-exited": lambda message: self._on_launcher_death(message["code"]),
            "stop": self._on_stop,
            "ctrl-c": self._on_ctrl_c,
            "peer-trouble": self._on_peer_trouble,
        }

    def _on_fork(self, message: Message) -> None:
        self._importing = ""
        self._roster.on_fork(message)
        if self._stopping:  # It has done nothing worth saving.
            self._roster.processes[message["pid"]].send(signal.SIGKILL)

    def _on_importing(self, message: Message) -> None:
        self._importing = f" while importing {message['module']}"

    def _on_weights(self, message: Message) -> None:
        if warning := self._weights.compare(message):
            self._console.say_once(warning, "unequal-weights")

    def _on_batch_size(self, message: Message) -> None:
        if process := self._roster.processes.get(message["pid"]):
            process.batch_size = message["size"]

    def _check_ranks_started(self) -> None:
        job, started = self._job, self._roster.count_ranks()
        if self._incidents or self._stopping or started >= job.ranks:
            return
        if job.replicates:
            self._fail_by_own_fault(
                f"saw only {started} of the job's {count(job.ranks, 'rank')} start"
            )
        elif job.spawns_itself and not started and job.ranks > 1:
            self._console.say(
                f"warning: the script ran as one process, and never started its {job.ranks} ranks."
            )

    def _fail_by_own_fault(self, what: str) -> None:
        own = Process(0, "tpulaunch", self._roster.launcher.source)
        self._note(Incident(own, None, 0, os.EX_SOFTWARE, what))
        self._kill_at = 0

    def _on_abandoned(self, _: Message) -> None:
        self._driver_gave_up = True

    def _on_failure(self, message: Message) -> None:
        errors, status = tuple(message["errors"]), message["status"]
        what = f"raised {errors[0]}" if errors else f"exited with status {status}"
        process, rank = self._roster.processes[message["pid"]], message["rank"]
        rank = rank if rank in process.ranks else None
        self._note(
            Incident(process, rank, message["time"], status, what, message["traceback"], errors)
        )

    def _on_exit(self, message: Message) -> None:
        if not (process := self._roster.processes.get(message["child"])):
            return
        process.alive = False
        if message["code"] and not process.has_failed:
            status, what = describe_death(message["code"], memory.oom_kills() > self._oom_kills)
            ranks: list[int | None] = [*sorted(process.ranks)]
            for rank in ranks or [None]:
                self._note(Incident(process, rank, message["time"], status, what))

    def _on_launcher_death(self, code: int) -> None:
        status, what = describe_death(code, memory.oom_kills() > self._oom_kills)
        self._incidents[:] = [each for each in self._incidents if each.errors]
        self._note(Incident(self._roster.launcher, None, 0, status or 1, what + self._importing))
        self._kill_at = 0

    def _note(self, incident: Incident) -> None:
        incident.process.has_failed = True
        if self._stopping or (incident.process.is_driver and self._driver_gave_up):
            return
        self._incidents.append(incident)
        self._peers.announce("hung" if incident.status == HUNG else "failed")
        now, first = time.monotonic(), min(each.time for each in self._incidents)
        self._terminate_at = min(now + self._timing.settle, first + self._timing.longest_settle)

    def _on_stop(self, message: Message) -> None:
        if self._stopping:
            if message["insistent"]:
                self._kill_at = 0
            return
        self._interrupted = not self._incidents
        self._peers.announce("interrupted")
        grace = self._timing.grace if self._interrupted else self._grace_after_failure()
        self._signal_all(message["signal"], grace)
        hint = "; Ctrl-C again ends it now" if message["signal"] == signal.SIGINT else ""
        name = signal_name(message["signal"])
        self._console.mention(f"{name}: the job has {grace:g} s to stop{hint}")

    def _on_ctrl_c(self, _: Message) -> None:
        for process in self._roster.working():
            process.send(signal.SIGINT)

    def _on_peer_trouble(self, message: Message) -> None:
        kind = message["kind"]
        if kind == "hung" and not self._incidents and not self._stopping:
            self._note_hang(self._timing.hang_timeout)
        elif kind in ("failed", "hung"):
            self._terminate_at = min(self._terminate_at, time.monotonic() + self._timing.settle)
        elif not self._stopping:  # Nothing is wrong with these ranks, so they may checkpoint.
            self._signal_all(signal.SIGTERM, self._timing.grace)
        elif kind == "lost" and self._kill_at:
            self._kill_at = time.monotonic() + self._timing.grace

    def _grace_after_failure(self) -> float:
        timing = self._timing
        hung = any(incident.status == HUNG for incident in self._incidents)
        alone = len(self._roster.processes) == 1 and not hung and not self._job.pod
        return timing.lone_exit if alone else timing.grace_after_failure

    def _signal_all(self, number: int, grace: float) -> None:
        self._kill_at = time.monotonic() + grace
        for process in self._roster.working():
            # One that has failed is already leaving, unless another rank shares it.
            is_leaving = process.has_failed and len(process.ranks) <= 1
            if not (is_leaving or process.has_finished):
                process.send(number)

    def _check_quietly(self) -> None:
        self._stop.poll()
        if (code := self._tree.exit_code()) is not None:
            self._on_launcher_death(code)
        driver = self._roster.driver
        if self._stopping or (driver and not driver.alive):
            self._roster.forget_vanished()
        elif not self._incidents:
            self._active_at = max(self._active_at, self._outputs.heard_at)
            self._check_silence(time.monotonic() - self._peers.last_active(self._active_at))

    def _check_silence(self, silence: float) -> None:
        limit = self._timing.hang_timeout
        if limit and not self._roster.count_ranks() and not self._job.spawns_itself:
            limit = max(limit, self._timing.startup_silence)
        if limit and silence >= limit:
            self._note_hang(limit)
        elif silence >= self._timing.long_silence and not self._mentioned_silence:
            self._mentioned_silence = True
            self._console.say(
                f"note: no output for {silence:.0f} s. XLA may be compiling; if the job is stuck, "
                "--hang-timeout SECONDS shows where each rank is."
            )

    def _note_hang(self, limit: float) -> None:
        what = f"hung{self._importing}: no output for {limit:g} s (--hang-timeout)"
        job = Process(0, "the job", self._roster.launcher.source)
        self._note(Incident(job, None, 0, HUNG, what, self._roster.dump_stacks()))

    def _collect_late_streams(self) -> None:
        """Empty the inbox, so that no output is lost and nothing reaches the next attempt."""
        self._kill_at = 0
        while not self._stop.inbox.empty():
            message = self._stop.inbox.get()
            if message["event"] == "forked":
                self._roster.on_fork(message)
            elif message["event"] in ("process", "rank"):
                self._handlers()[message["event"]](message)
            else:
                for fd in message.get("fds", ()):
                    os.close(fd)
