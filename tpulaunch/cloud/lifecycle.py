"""A job on a Cloud TPU: get the TPU, run, get another if Google takes it, and clean up."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tpulaunch.cloud import takeover
from tpulaunch.cloud.access import Access
from tpulaunch.cloud.provider import Provider
from tpulaunch.cloud.refusals import Refusal
from tpulaunch.cloud.resources import Tpu
from tpulaunch.cloud.spec import TpuSpec
from tpulaunch.cloud.waiting import Stopped, Wait
from tpulaunch.errors import LaunchError
from tpulaunch.model.outcome import HOST_LOST, FailureKind, Outcome, State
from tpulaunch.remote.fanout import Fanout
from tpulaunch.remote.hosts import Unreachable
from tpulaunch.remote.results import Results, other_work
from tpulaunch.remote.run import RemoteRun, reconnect
from tpulaunch.remote.ssh import SSH_FAILED, Transport
from tpulaunch.rendezvous.protocol import silence_limit
from tpulaunch.supervise.stopping import StopRequests

_PATIENCE_WITH_SSH = 300.0  # A new VM refuses keys for a while.
_PATIENCE_FOR_MAINTENANCE = 4500.0  # Its notice can come an hour ahead.


class Lifecycle:
    def __init__(self, run: RemoteRun, provider: Provider, access: Access, spec: TpuSpec | None):
        self._run, self._provider, self._access, self._spec = run, provider, access, spec
        self._options, self._say = run.request.options, run.console.say
        self._reason_to_keep: str | None = None  # In spite of --delete-after.

    def run(self) -> Outcome:
        self._check_and_warn()
        try:
            outcome = self._until_it_ends()
        except Stopped:
            outcome = Outcome.interrupted(self._run.stop.signal)
        except LaunchError as error:
            outcome = Outcome.refused(error)
        outcome = self._run.report(outcome)
        if self._options.cloud.delete_after and outcome.state is not State.DETACHED:
            try:
                self._delete_after()
            except Stopped:
                pass
            except LaunchError as error:
                self._say(f"error: --delete-after: {error}")
                return replace(outcome, status=outcome.status or HOST_LOST)
        return outcome

    def _check_and_warn(self) -> None:
        options, provider = self._options, self._provider
        tpu = provider.find()
        if not tpu and not self._spec:
            raise LaunchError(
                f"There is no TPU {provider.name} in {', '.join(provider.zones)}. Check "
                "`tpulaunch tpu list`, or add --create TYPE."
            )
        if tpu and options.cloud.delete_after and not tpu.belongs_to(provider.settings.user):
            raise LaunchError(
                f"--delete-after is only for a TPU that you made with tpulaunch, and the labels of "
                f"{tpu} do not say so. Drop it."
            )
        if tpu and tpu.ids and not tpu.is_dead and tpu.state not in ("CREATING", "PROVISIONING"):
            self._reason_to_keep = (
                "it was there before, and its hosts have not said that it is idle"
            )
        if self._spec and (options.tpu.spot or (tpu and tpu.head.spot)):
            self._say(
                "a preempted TPU is replaced by one with blank disks: only outside storage, such as "
                f"gs://, survives. That needs this process ({self._run.identity}) to stay alive."
            )

    def _until_it_ends(self) -> Outcome:
        budget, preemptions = self._options.cloud.max_preemptions, 0
        while True:
            tpu = self._get_tpu(patient=preemptions > 0)
            outcome, loss = self._launch_on(tpu, restarted=preemptions > 0)
            if not loss:
                return outcome
            preemptions += 1
            if loss != "maintenance":
                self._reason_to_keep = None
            self._run.leave_hosts()
            self._provider.entry.release_run()
            if loss == "deletion":
                return Outcome.host_lost(f"{tpu} was deleted")
            if loss == "preemption":
                if not self._spec:
                    return Outcome.host_lost(f"{tpu} was preempted. --create TYPE replaces it.")
                self._say(f"{tpu} was preempted")
                self._provider.delete_own(tpu)
            if preemptions > budget:
                return Outcome.host_lost(f"giving up: --max-preemptions is {budget}")
            self._say(f"starting again after {loss} ({preemptions} of at most {budget})")

    def _get_tpu(self, patient: bool) -> Tpu:
        provider = self._provider
        if self._spec:
            return provider.obtain(self._spec, patient or self._spec.is_queued)
        if not (tpu := provider.find()) or tpu.is_dead:
            state = tpu.state if tpu else "gone"
            raise LaunchError(f"{provider.name} is {state}. Add --create TYPE to replace it.")
        provider.entry.note(zone=tpu.zone)
        return provider.await_ready(tpu.zone)

    def _launch_on(self, tpu: Tpu, restarted: bool) -> tuple[Outcome, str | None]:
        """The outcome, and the loss of the TPU that explains it, if one does."""
        run, entry = self._run, self._provider.entry
        place = {"project": self._provider.settings.project, "zone": tpu.zone, "nodes": tpu.ids}
        deletion = {"name": tpu.name, **place} if self._options.cloud.delete_after else None
        try:
            config = run.record.folder / "ssh_config"
            hosts = self._access.arrange(tpu, config)
            earlier = takeover.take_over(run, self._provider, tpu, hosts, str(config))
            transport = Transport(str(config), _PATIENCE_WITH_SSH, self._access.explain_denial)
            with run.on_hosts(hosts, transport, earlier) as fanout, self._watching(tpu, fanout):
                takeover.note(run, entry, tpu)
                run.set_pending(fetch=True, delete=deletion)
                outcome = self._start(fanout, bool(earlier), restarted)
                suspect, notice = _may_be_a_loss(outcome, fanout), fanout.notice
                if outcome.state is not State.DETACHED and not (suspect and fanout.is_going_down):
                    outcome = self._collect(fanout, outcome)
        except (Unreachable, Refusal) as error:
            outcome, suspect, notice = Outcome.refused(error), True, None
        return outcome, self._confirm_loss(tpu, notice) if suspect else None

    def _start(self, fanout: Fanout, takes_over: bool, restarted: bool) -> Outcome:
        request = replace(self._run.request, restarted=restarted)
        try:
            return fanout.watch() if takes_over else fanout.launch(request)
        except Unreachable:
            raise
        except LaunchError as error:
            return Outcome.refused(error)
        finally:
            if fanout.has_started:
                self._reason_to_keep = "its results have not been fetched"

    @contextlib.contextmanager
    def _watching(self, tpu: Tpu, fanout: Fanout) -> Iterator[None]:
        """ssh to a preempted VM may only hang, so ask the API too."""
        over = StopRequests()

        def watch() -> None:
            wait = Wait(over, self._say, self._provider.service.clock)
            with contextlib.suppress(Stopped):
                while not self._loss_of(tpu):
                    wait.pause()
                fanout.give_up(after=self._options.job.grace_after_stop)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            over.request(signal.SIGTERM)

    def _loss_of(self, tpu: Tpu) -> str | None:
        try:
            now = self._provider.service.find(tpu.zone, tpu.name)
        except Refusal:
            return None
        if not now or now.was_deleted:
            return "deletion"
        if now.is_dead:
            return "preemption"
        return "maintenance" if now.state != "READY" else None

    def _confirm_loss(self, tpu: Tpu, notice: str | None) -> str | None:
        """Only Google's word counts: a notice on a worker, or the state in the API, which lags."""
        wait = self._provider.wait()
        if self._run.stop.signal or notice == "preemption":
            return None if self._run.stop.signal else notice
        patience = _PATIENCE_FOR_MAINTENANCE if notice else 2 * silence_limit()
        while not (loss := self._loss_of(tpu)) and wait.elapsed < patience:
            wait.show("waiting for maintenance" if notice else "checking for a preemption")
            wait.pause()
        return loss or notice

    def _collect(self, fanout: Fanout, outcome: Outcome) -> Outcome:
        run, entry = self._run, self._provider.entry
        if not self._options.cloud.delete_after:
            outcome = run.collect(fanout, outcome)
            is_back = not run.record.reminder()
        elif not fanout.has_started:
            with reconnect(run.record) as group:  # The first connections may be busy, or refused.
                self._reason_to_keep, is_back = other_work(group, self._reason_to_keep), True
        else:
            results = Results(fanout.group, run.console, Path.cwd())
            results.fetch(self._options.fanout.fetch)
            unsafe = results.secure(run.record.folder, expects_all=outcome.succeeded)
            self._reason_to_keep, is_back = unsafe or other_work(fanout.group), not unsafe
            outcome = replace(outcome, status=outcome.status or (0 if is_back else SSH_FAILED))
        if is_back:  # Else a repeated command fetches, and does not run the job again.
            entry.note(launch=None, for_a_run=False)
        return outcome

    def _delete_after(self) -> None:
        tpu = self._provider.find()
        if not tpu or not tpu.belongs_to(self._provider.settings.user):
            return
        if self._reason_to_keep and not tpu.is_dead:
            self._say(f"keeping {tpu}: {self._reason_to_keep}")
            return
        self._run.leave_hosts()
        self._provider.delete(tpu)


def _may_be_a_loss(outcome: Outcome, fanout: Fanout) -> bool:
    """If every host lived to report a failure, it was the job's own."""
    if outcome.state in (State.SUCCEEDED, State.DETACHED):
        return False
    if outcome.state is State.REFUSED and not fanout.has_started:
        return False
    was_stopped = outcome.state is State.INTERRUPTED or outcome.status == 128 + signal.SIGTERM
    return was_stopped or outcome.kind is FailureKind.HOST_LOST or not fanout.all_reported
