"""What a startup script's unit runs: prepare the job, then become its Python and supervise it."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import re
import signal
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tpulaunch import pipeline, script
from tpulaunch.deploy import code, status
from tpulaunch.errors import LaunchError
from tpulaunch.files import write_whole
from tpulaunch.host import observe
from tpulaunch.host.guest import Guest
from tpulaunch.host.model import Host
from tpulaunch.model.hardware import SliceType
from tpulaunch.model.outcome import FailureKind, State
from tpulaunch.options.fields import build
from tpulaunch.options.groups import JobOptions
from tpulaunch.redact import Redactor
from tpulaunch.remote import bundle
from tpulaunch.remote.setup import Builder, activated
from tpulaunch.supervise.console import Screen

SPEC = Path("/etc/tpulaunch/job.json")
TRY_AGAIN = 75  # systemd starts the unit again after this status.


@dataclass(frozen=True)
class Spec:
    target: str
    as_module: bool
    args: list[str]
    options: dict[str, Any]
    setup: dict[str, str]
    code: str | None
    ref: str | None
    secrets: dict[str, str]

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(vars(self)).encode()).hexdigest()[:12]

    @property
    def finished(self) -> Path:
        return status.FOLDER / f"finished-{self.digest}"

    @property
    def started(self) -> Path:
        return status.FOLDER / f"started-{self.digest}"

    def report(self, stage: str, busy: bool = False) -> None:
        status.report(stage, [*["-m"] * self.as_module, self.target, *self.args], busy)


def main() -> int:
    spec = Spec(**json.loads(SPEC.read_bytes()))
    is_prepared = sys.argv[1:] == ["prepared"]
    if not is_prepared and spec.finished.exists():
        spec.report(spec.finished.read_text())
        return 0
    fcntl.flock(os.open(status.LOCK, os.O_WRONLY | os.O_CREAT, 0o644), fcntl.LOCK_EX)
    try:
        return _supervise(spec) if is_prepared else _prepare(spec)
    except (LaunchError, OSError) as error:
        hide = Redactor(os.environ, secret_names=spec.secrets)
        print(f"tpulaunch: error: {(text := hide.text(str(error)))}", file=sys.stderr)
        spec.report(f"failed to start: {text.splitlines()[0]:.200}")
        return 1 if is_prepared else TRY_AGAIN


def _prepare(spec: Spec) -> NoReturn:
    os.environ["PATH"] += ":/snap/bin"  # Where Ubuntu's images have gcloud.
    os.environ.update({name: code.read_secret(id_) for name, id_ in spec.secrets.items()})
    folder = Path(spec.target).parent if os.path.isabs(spec.target) else Path.home()
    if spec.code:
        spec.report("getting the code", busy=True)
        folder = code.fetch(
            spec.code, spec.ref, Path.home() / f"tpulaunch-jobs/startup-{spec.digest}"
        )
        if spec.code.startswith("gs://"):
            folder = _past_wrapper(folder, spec.target)
    os.chdir(folder)
    python = Builder(
        folder,
        Path.home() / f".cache/tpulaunch/environments/startup-{spec.digest}",
        {**os.environ, **spec.options.get("env", {})},
        lambda step: spec.report(step, busy=True),
    ).prepare(*map(spec.setup.get, ("python", "requirements", "setup")))
    os.execve(
        python, [*bundle.command(python, __name__), "prepared"], activated(os.environ, python)
    )


def _past_wrapper(folder: Path, target: str) -> Path:
    """An archive often holds one folder, with everything inside it."""
    top = re.split("[/.:]", target.removeprefix("./"))[0]
    if (folder / top).exists() or (folder / f"{top}.py").exists():
        return folder
    only, *others = [*folder.iterdir()] or [folder]
    return only if only.is_dir() and not others else folder


def _await_metadata(spec: Spec) -> bool:
    """A host boots while the others are still being made."""
    deadline = time.monotonic() + spec.options["join_timeout"]
    for tries in itertools.count():
        if is_described_whole(observe(os.environ), os.environ):
            break
        if time.monotonic() > deadline:
            return False
        if not tries:
            spec.report("waiting for the slice's metadata", busy=True)
        time.sleep(5)
    return True


def is_described_whole(host: Host, environ: Mapping[str, str]) -> bool:
    if not host.bus.functions or environ.get("TPU_SKIP_MDS_QUERY"):
        return True
    if not (host.metadata and host.metadata.accelerator_type):
        return False
    kind = SliceType.try_parse(host.metadata.accelerator_type)
    named = [name for name in host.metadata.hostnames.split(",") if name]
    return not kind or max(len(named), 1) * host.bus.chips >= kind.chips


def _supervise(spec: Spec) -> int:
    guest = Guest(os.environ)
    if notice := guest.pending_notice():
        spec.report(f"waiting for {notice}", busy=True)
        while guest.pending_notice():
            time.sleep(5)
    if not _await_metadata(spec):
        spec.report("failed to start: the metadata does not list the slice's hosts")
        return TRY_AGAIN
    options = build(JobOptions, spec.options)
    found = script.read(
        spec.target, spec.args, Path.cwd(), spec.as_module, sys.path, options.engine
    )
    with pipeline.prepare(found, options) as launch:
        run = launch.open_run(secret_names=spec.secrets, restarted=spec.started.exists())
        with contextlib.suppress(OSError):
            spec.started.touch()
        guest.watch(lambda: run.stop.request(signal.SIGTERM))
        spec.report("running", busy=True)
        outcome = run.execute(Screen.of_this_process())

    if (
        outcome.state is State.INTERRUPTED
        or outcome.status == 128 + signal.SIGTERM
        or outcome.kind is FailureKind.HOST_LOST
    ):
        spec.report(f"interrupted by {guest.notice}" if guest.notice else "interrupted")
        was_stopped_here = run.stop.signal and not guest.notice
        return 0 if was_stopped_here else TRY_AGAIN
    if outcome.kind is FailureKind.RENDEZVOUS:
        spec.report("failed to start: the hosts did not meet")
        return TRY_AGAIN
    ending = f"failed ({outcome.status})" if outcome.status else "succeeded"
    with contextlib.suppress(OSError):
        write_whole(spec.finished, [ending.encode()])
        os.sync()
    spec.report(ending)
    return int(bool(outcome.status))
