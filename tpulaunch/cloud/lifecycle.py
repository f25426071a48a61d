"""A job on a Cloud TPU: get the TPU, run, get another if Google takes it, and clean up."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tpulaunch.cloud import handover
from tpulaunch.cloud.access import Access
from tpulaunch.cloud.order import Order
from tpulaunch.cloud.provider import Provider
from tpulaunch.cloud.refusals import Refusal
from tpulaunch.cloud.resources import Tpu
from tpulaunch.cloud.waiting import Stopped, Wait
from tpulaunch.errors import LaunchError
from tpulaunch.pod.client import RemoteRun, refusal
from tpulaunch.pod.fanout import Ending, Fanout
from tpulaunch.pod.fleet import Unreachable
from tpulaunch.pod.ssh import SSH_FAILED, Transport
from tpulaunch.pod.wire import silence_limit
from tpulaunch.supervise.outcome import HOST_LOST
from tpulaunch.supervise.stopping import StopRequests

_PATIENCE_WITH_SSH = 300.0  # A new VM refuses keys for a while.
_PATIENCE_FOR_MAINTENANCE = 600.0


class Lifecycle:
    def __init__(self, run: RemoteRun, provider: Provider, access: Access, order: Order | None):
        self._run, self._provider, self._access, self._order = run, provider, access, order
        self._options, self._say = run.request.options, run.console.say
        self._holds_results = False  # Whether the TPU has something that is not safely here.

    def run(self) -> Ending:
        self._check_and_warn()
        try:
            ending = self._until_it_ends()
        except Stopped:
            ending = {"state": "interrupted", "status": 128 + (self._run.stop.signal or 0)}
        except LaunchError as error:
            ending = refusal(error)
        self._run.report(ending)
        if self._options.delete_after and ending["state"] != "detached":
            with contextlib.suppress(Stopped):
                self._delete_after(ending)
        return ending

    def _check_and_warn(self) -> None:
        options, provider = self._options, self._provider
        tpu = provider.find()
        if not tpu and not self._order:
            raise LaunchError(
                f"There is no TPU {provider.name} in {', '.join(provider.zones)}. Check "
                "`tpulaunch tpu list`, or add --create TYPE."
            )
        if tpu and options.delete_after and not tpu.belongs_to(provider.settings.user):
            raise LaunchError(
                f"--delete-after is only for a TPU that you made with tpulaunch, and the labels of "
                f"{tpu} do not say so. Drop it."
            )
        if self._order and (options.spot or (tpu and tpu.head.spot)):
            self._say(
                "a preempted TPU is replaced by one with blank disks: only outside storage, such as "
                f"gs://, survives. That needs this process ({self._run.identity}) to stay alive."
            )

    def _until_it_ends(self) -> Ending:
        budget, preemptions = self._options.max_preemptions, 0
        while True:
            tpu = self._get_tpu(patient=preemptions > 0)
            ending, suspect = self._launch_on(tpu, restarted=preemptions > 0)
            if not suspect or not (loss := self._confirm_loss(tpu, ending)):
                return ending
            preemptions += 1
            self._holds_results = False
            self._run.leave_hosts()
            self._provider.page.release_run()
            lost = {"state": "failed", "status": HOST_LOST}
            if loss == "deletion":
                return {**lost, "report": f"{tpu} was deleted"}
            if loss == "preemption":
                if not self._order:
                    return {**lost, "report": f"{tpu} was preempted. --create TYPE replaces it."}
                self._say(f"{tpu} was preempted")
                self._provider.delete_own(tpu)
            if preemptions > budget:
                return {**lost, "report": f"giving up: --max-preemptions is {budget}"}
            self._say(f"starting again after {loss} ({preemptions} of at most {budget})")

    def _get_tpu(self, patient: bool) -> Tpu:
        provider = self._provider
        if self._order:
            return provider.obtain(self._order, patient or self._order.is_queued)
        if not (tpu := provider.find()) or tpu.is_dead:
            state = tpu.state if tpu else "gone"
            raise LaunchError(f"{provider.name} is {state}. Add --create TYPE to replace it.")
        provider.page.note(zone=tpu.zone)
        return provider.await_ready(tpu.zone)

    def _launch_on(self, tpu: Tpu, restarted: bool) -> tuple[Ending, bool]:
        """The ending, and whether losing the TPU could explain it."""
        run, page = self._run, self._provider.page
        try:
            config = run.record.folder / "ssh_config"
            hosts = self._access.arrange(tpu, config)
            earlier = handover.take_over(run, page, tpu, hosts, str(config))
            transport = Transport(str(config), _PATIENCE_WITH_SSH)
            with run.on_hosts(hosts, transport, earlier) as fanout, self._watching(tpu, fanout):
                handover.note(run, page, tpu)
                request = replace(run.request, restarted=restarted)
                ending = fanout.watch() if earlier else fanout.launch(request)
                ending["notice"] = fanout.notice
                suspect = _may_be_a_loss(ending, fanout)
                if ending["state"] != "detached" and not (suspect and fanout.is_doomed):
                    self._collect(fanout, ending)
                    page.note(launch=None, for_a_run=False)
        except (Unreachable, Refusal) as error:
            return refusal(error), True
        return ending, suspect

    @contextlib.contextmanager
    def _watching(self, tpu: Tpu, fanout: Fanout) -> Iterator[None]:
        """ssh to a preempted VM may only hang, so ask the API too."""
        over = StopRequests()

        def watch() -> None:
            wait = Wait(over, self._say)
            with contextlib.suppress(Stopped):
                while not self._loss_of(tpu):
                    wait.pause()
                fanout.give_up(after=self._options.grace_after_stop)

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

    def _confirm_loss(self, tpu: Tpu, ending: Ending) -> str | None:
        """Only Google's word counts: a notice on a worker, or the state in the API, which lags."""
        notice, wait = ending.get("notice"), Wait(self._run.stop, self._say)
        if self._run.stop.signal or notice == "preemption":
            return None if self._run.stop.signal else notice
        patience = _PATIENCE_FOR_MAINTENANCE if notice else 2 * silence_limit()
        while not (loss := self._loss_of(tpu)) and wait.elapsed < patience:
            wait.show("waiting for maintenance" if notice else "checking for a preemption")
            wait.pause()
        return loss or notice

    def _collect(self, fanout: Fanout, ending: Ending) -> None:
        if not fanout.has_started:
            return
        options, succeeded = self._options, ending["state"] == "succeeded"
        self._holds_results = True
        # A job that failed early has made nothing to fetch. One that succeeded should have.
        safe = fanout.fetch(options.fetch, Path.cwd(), required=succeeded and options.delete_after)
        if options.delete_after:
            safe &= fanout.save_rank_logs(self._run.record.folder)
        self._holds_results = not safe
        ending["status"] = ending["status"] or (0 if safe else SSH_FAILED)

    def _delete_after(self, ending: Ending) -> None:
        try:
            tpu = self._provider.find()
            if not tpu or not tpu.belongs_to(self._provider.settings.user):
                return
            in_use = self._provider.page.read().get("launch")
            if (self._holds_results or in_use) and not tpu.is_dead:
                self._say(f"keeping {tpu}: not everything on it is safely back")
                return
            self._run.leave_hosts()
            self._provider.delete(tpu)
        except LaunchError as error:
            self._say(f"error: --delete-after: {error}")
            ending["status"] = ending["status"] or HOST_LOST


def _may_be_a_loss(ending: Ending, fanout: Fanout) -> bool:
    """If every host lived to report a failure, it was the job's own."""
    if ending["state"] in ("succeeded", "detached"):
        return False
    was_stopped = ending["state"] == "interrupted" or ending["status"] == 128 + signal.SIGTERM
    return was_stopped or ending["status"] == HOST_LOST or not fanout.all_reported
