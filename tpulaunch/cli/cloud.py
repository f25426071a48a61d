"""`tpulaunch tpu create`, `list` and `delete`, and `run --tpu`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from tpulaunch import flags
from tpulaunch.cli import many_hosts
from tpulaunch.cli.command import Command
from tpulaunch.cli.runs import print_table
from tpulaunch.cloud import startup
from tpulaunch.cloud.access import Access, Key
from tpulaunch.cloud.billing import Billing
from tpulaunch.cloud.ledger import Page
from tpulaunch.cloud.lifecycle import Lifecycle
from tpulaunch.cloud.order import Order
from tpulaunch.cloud.provider import Provider
from tpulaunch.cloud.resources import Tpu
from tpulaunch.cloud.service import Call, Service, deletion
from tpulaunch.cloud.settings import Settings, check_name, need_zones
from tpulaunch.cloud.waiting import Stopped
from tpulaunch.errors import LaunchError
from tpulaunch.flags import option, switch
from tpulaunch.hardware import SliceType
from tpulaunch.options import Options, OrderOptions, PlaceOptions, refuse_conflicts
from tpulaunch.pod.client import RemoteRun
from tpulaunch.pod.fanout import Ending
from tpulaunch.pod.ssh import check_client
from tpulaunch.supervise.stopping import StopRequests


# fmt: off
@dataclass(frozen=True)
class CreateOptions(OrderOptions):
    type: SliceType | None = option(None, flags.read_type, "TYPE", "of each slice, such as v5e-16")
    startup_script: str | None = option(
        None, flags.read_text, "FILE", "for every worker, as `tpulaunch startup-script` prints it")
    dry_run: bool = switch("show the requests and send none")
    json: bool = switch("print JSON")
# fmt: on


@dataclass(frozen=True)
class ListOptions(PlaceOptions):
    json: bool = switch("print JSON")


@dataclass(frozen=True)
class DeleteOptions(PlaceOptions):
    dry_run: bool = switch("show the requests and send none")


def _say(text: str) -> None:
    print(f"tpulaunch: {text}", file=sys.stderr)


def _the_name(operands: list[str], example: str) -> str:
    if not operands:
        raise LaunchError(f"Name the TPU, as in: tpulaunch tpu {example}")
    return check_name(operands[0])


@contextlib.contextmanager
def _working_on(
    name: str, settings: Settings, service: Service, stop: StopRequests, say: Callable[[str], None]
) -> Iterator[Provider]:
    """However the work ends, the user learns what is still billed."""
    billing = Billing(settings, service, os.environ)
    for warning in billing.idle_warnings(but=name):
        say(warning)
    try:
        yield Provider(name, settings, service, Page(os.environ, settings.project, name), stop, say)
    finally:
        for line in billing.statement(name):
            say(line)


def _interruptibly(name: str, settings: Settings, work: Callable[[Provider], None]) -> int:
    stop, service = StopRequests(), Service(settings)
    with contextlib.suppress(Stopped), stop.listening():
        with _working_on(name, settings, service, stop, _say) as provider:
            work(provider)
        return 0
    return 128 + (stop.signal or 0)


def _order(
    name: str,
    kind: SliceType,
    options: OrderOptions,
    settings: Settings,
    dry_run: bool,
    metadata: Mapping[str, str],
) -> Order:
    order = Order(name, kind, options, settings, metadata)
    if order.warning:
        _say(order.warning)
    key = "<your key>" if dry_run else Key.of(settings.user, os.environ).entry
    return dataclasses.replace(order, metadata={**metadata, "ssh-keys": key})


def _as_data(calls: list[Call]) -> list[dict[str, object]]:
    return [dataclasses.asdict(call) for call in calls]


def create(options: CreateOptions, operands: list[str]) -> int:
    name = _the_name(operands, "create NAME --type v5e-8")
    if not options.type:
        raise LaunchError(f"Give its type, as in: tpulaunch tpu create {name} --type v5e-8")
    refuse_conflicts(options)
    settings, metadata = Settings.read(options, os.environ), {}
    if options.startup_script:
        script = startup.read_script(options.startup_script)
        metadata["startup-script"] = f"<{len(script)} characters>" if options.dry_run else script
    order = _order(name, options.type, options, settings, options.dry_run, metadata)
    if options.dry_run:
        print(json.dumps({"requests": _as_data(list(map(order.call, settings.zones)))}, indent=2))
        return 0

    def work(provider: Provider) -> None:
        with provider.page.held():
            tpu = provider.obtain(order, patient=order.is_queued)
        if not metadata.items() <= tpu.nodes[0].metadata.items():
            _say(f"warning: {name} was made earlier, and keeps the startup script that it had")
        print(json.dumps(_describe(tpu, settings), indent=2) if options.json else f"{tpu} is ready")

    return _interruptibly(name, settings, work)


def _describe(tpu: Tpu, settings: Settings) -> dict[str, object]:
    return {
        "name": tpu.name,
        "zone": tpu.zone,
        "type": tpu.head.type,
        "slices": tpu.slices,
        "state": tpu.state,
        "spot": tpu.head.spot,
        "queued": bool(tpu.queued),
        "own": tpu.belongs_to(settings.user),
        "workers": [vars(worker) for node in tpu.nodes for worker in node.workers],
    }


def list_(options: ListOptions, _: list[str]) -> int:
    settings = Settings.read(options, os.environ)
    billing = Billing(settings, Service(settings), os.environ)
    zones = need_zones(settings.zones if options.zone else billing.known_zones())
    tpus = list(billing.survey(zones))
    jobs = list(map(billing.job_on, tpus))
    if options.json:
        described = [
            {**_describe(tpu, settings), "job": job} for tpu, job in zip(tpus, jobs, strict=True)
        ]
        print(json.dumps({"tpus": described}, indent=2))
    elif tpus:
        print_table([("NAME", "ZONE", "TYPE", "STATE", "JOB"), *map(_row, tpus, jobs)])
    else:
        _say(f"no TPU in {', '.join(zones)}")
    for warning in filter(None, map(billing.idle_warning, tpus, jobs)):
        _say(warning)
    return 0


def _row(tpu: Tpu, job: str) -> tuple[str, ...]:
    return tpu.name, tpu.zone, tpu.kind, tpu.state, job


def delete(options: DeleteOptions, operands: list[str]) -> int:
    name, settings = _the_name(operands, "delete NAME"), Settings.read(options, os.environ)
    if options.dry_run:
        noted = None if options.zone else Page(os.environ, settings.project, name).zone
        zones = need_zones((noted,) if noted else settings.zones)
        calls = [
            deletion(settings.project, z, name, queued) for z in zones for queued in (True, False)
        ]
        print(json.dumps({"requests": _as_data(calls)}, indent=2))
        return 0

    def work(provider: Provider) -> None:
        if tpu := provider.find():
            provider.delete(tpu)
        else:
            _say(f"there is no TPU {name} in {', '.join(provider.zones)}")
            provider.page.forget()

    return _interruptibly(name, settings, work)


def run_on_tpu(options: Options, target: str, as_module: bool, args: list[str]) -> int:
    name, settings = check_name(options.tpu or ""), Settings.read(options, os.environ)
    request = many_hosts.make_request(options, target, as_module, args)
    kind = options.create
    order = _order(name, kind, options, settings, options.dry_run, {}) if kind else None
    if options.dry_run:
        calls = list(map(order.call, settings.zones)) if order else []
        if options.delete_after:
            queued = bool(order and order.is_queued)
            calls += [deletion(settings.project, zone, name, queued) for zone in settings.zones]
        many_hosts.print_dry_run(request, {"tpu": name, "requests": _as_data(calls)})
        return 0
    check_client(options.ssh_config)
    if options.iap and not shutil.which("gcloud"):
        raise LaunchError("--iap needs gcloud on PATH. Install it, or use --internal-ip.")
    service, key = Service(settings), Key.of(settings.user, os.environ)

    def job(run: RemoteRun) -> Ending:
        with (
            _working_on(name, settings, service, run.stop, run.console.say) as provider,
            provider.page.held(),
        ):
            return Lifecycle(run, provider, Access(provider, options, key), order).run()

    return many_hosts.execute(RemoteRun(request, os.environ), job)


COMMANDS = {
    "tpu create": Command(CreateOptions, create, "NAME", 1, "Repeating it never makes a second."),
    "tpu list": Command(ListOptions, list_, notes="It also looks where tpulaunch has made TPUs."),
    "tpu delete": Command(DeleteOptions, delete, "NAME", 1, "Its queued resource goes too."),
}
