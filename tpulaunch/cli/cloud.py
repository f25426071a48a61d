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
from typing import Any

from tpulaunch.cli import many_hosts
from tpulaunch.cli.runs import print_table
from tpulaunch.cloud.access import Access, Key
from tpulaunch.cloud.billing import Billing
from tpulaunch.cloud.ledger import LedgerEntry
from tpulaunch.cloud.lifecycle import Lifecycle
from tpulaunch.cloud.provider import Provider
from tpulaunch.cloud.resources import Tpu
from tpulaunch.cloud.service import Call, Service, deletion
from tpulaunch.cloud.settings import Settings, check_name, need_zones
from tpulaunch.cloud.spec import TpuSpec
from tpulaunch.cloud.waiting import Stopped
from tpulaunch.deploy import startup
from tpulaunch.errors import LaunchError
from tpulaunch.model.hardware import SliceType
from tpulaunch.model.outcome import Outcome
from tpulaunch.options.fields import group, option, switch
from tpulaunch.options.groups import PlaceOptions, RunOptions, TpuOptions
from tpulaunch.options.parser import Command
from tpulaunch.options.readers import read_text, read_type
from tpulaunch.remote.run import RemoteRun
from tpulaunch.remote.ssh import check_client
from tpulaunch.supervise.stopping import StopRequests


# fmt: off
@dataclass(frozen=True)
class CreateOptions:
    place: PlaceOptions = group(PlaceOptions)
    tpu: TpuOptions = group(TpuOptions)
    type: SliceType | None = option(None, read_type, "TYPE", "of each slice, such as v5e-16")
    startup_script: str | None = option(
        None, read_text, "FILE", "for every worker, as `tpulaunch startup-script` prints it")
    dry_run: bool = switch("show the requests and send none")
    json: bool = switch("print JSON")
# fmt: on


@dataclass(frozen=True)
class ListOptions:
    place: PlaceOptions = group(PlaceOptions)
    json: bool = switch("print JSON")


@dataclass(frozen=True)
class DeleteOptions:
    place: PlaceOptions = group(PlaceOptions)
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
        yield Provider(
            name, settings, service, LedgerEntry(os.environ, settings.project, name), stop, say
        )
    finally:
        for line in billing.statement(name):
            say(line)


def _interruptibly(
    name: str,
    settings: Settings,
    work: Callable[[Provider], None],
    say: Callable[[str], None] = _say,
) -> int:
    stop, service = StopRequests(), Service(settings)
    with contextlib.suppress(Stopped), stop.listening():
        with _working_on(name, settings, service, stop, say) as provider:
            work(provider)
        return 0
    return 128 + (stop.signal or 0)


def _spec(
    name: str,
    kind: SliceType,
    options: CreateOptions | RunOptions,
    settings: Settings,
    metadata: Mapping[str, str],
) -> TpuSpec:
    spec = TpuSpec(name, kind, options.tpu, settings, metadata, isinstance(options, RunOptions))
    for warning in spec.warnings():
        _say(f"warning: {warning}")
    key = "<your key>" if options.dry_run else Key.of(settings.user, os.environ).entry
    return dataclasses.replace(spec, metadata={**metadata, "ssh-keys": key})


def _as_data(calls: list[Call]) -> list[dict[str, object]]:
    return [dataclasses.asdict(call) for call in calls]


def create(options: CreateOptions, operands: list[str]) -> int:
    name = _the_name(operands, "create NAME --type v5e-8")
    if not options.type:
        raise LaunchError(f"Give its type, as in: tpulaunch tpu create {name} --type v5e-8")
    settings, metadata = Settings.read(options.place, os.environ), {}
    if options.startup_script:
        script = startup.read_script(options.startup_script)
        metadata["startup-script"] = f"<{len(script)} characters>" if options.dry_run else script
    spec = _spec(name, options.type, options, settings, metadata)
    if options.dry_run:
        print(json.dumps({"requests": _as_data(list(map(spec.call, settings.zones)))}, indent=2))
        return 0

    def work(provider: Provider) -> None:
        with provider.entry.held():
            tpu = provider.obtain(spec, patient=spec.is_queued)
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
    settings = Settings.read(options.place, os.environ)
    billing = Billing(settings, Service(settings), os.environ)
    zones = need_zones(settings.zones if options.place.zone else billing.known_zones())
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
    name, settings = _the_name(operands, "delete NAME"), Settings.read(options.place, os.environ)
    if options.dry_run:
        noted = None if options.place.zone else LedgerEntry(os.environ, settings.project, name).zone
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
            provider.entry.forget()

    return _interruptibly(name, settings, work)


def delete_pending(tpu: Mapping[str, Any], say: Callable[[str], None]) -> int:
    """The `--delete-after` of a run whose client did not get so far."""

    def work(provider: Provider) -> None:
        with provider.entry.held():
            found = provider.find()
            if found and found.ids == tpu["nodes"]:  # Else another has its name now.
                provider.delete_own(found)

    settings = Settings.read(PlaceOptions(tpu["zone"], tpu["project"]), os.environ)
    return _interruptibly(tpu["name"], settings, work, say)


def run_on_tpu(options: RunOptions, target: str, as_module: bool, args: list[str]) -> int:
    name, settings = check_name(options.cloud.tpu or ""), Settings.read(options.place, os.environ)
    request = many_hosts.make_request(options, target, as_module, args)
    kind = options.cloud.create
    spec = _spec(name, kind, options, settings, {}) if kind else None
    if options.dry_run:
        calls = list(map(spec.call, settings.zones)) if spec else []
        if options.cloud.delete_after:
            queued = bool(spec and spec.is_queued)
            calls += [deletion(settings.project, zone, name, queued) for zone in settings.zones]
        many_hosts.print_dry_run(request, {"tpu": name, "requests": _as_data(calls)})
        return 0
    check_client(options.fanout.ssh_config)
    if options.tpu.iap and not shutil.which("gcloud"):
        raise LaunchError("--iap needs gcloud on PATH. Install it, or use --internal-ip.")
    service, key = Service(settings), Key.of(settings.user, os.environ)

    def job(run: RemoteRun) -> Outcome:
        with (
            _working_on(name, settings, service, run.stop, run.console.say) as provider,
            provider.entry.held(),
        ):
            return Lifecycle(run, provider, Access(provider, options, key), spec).run()

    return many_hosts.execute(RemoteRun(request, os.environ), job)


COMMANDS = {
    "tpu create": Command(CreateOptions, create, "NAME", 1, "Repeating it never makes a second."),
    "tpu list": Command(ListOptions, list_, notes="It also looks where tpulaunch has made TPUs."),
    "tpu delete": Command(DeleteOptions, delete, "NAME", 1, "Its queued resource goes too."),
}
