"""The client's hold on one job across its hosts: set up, start, follow, signal, fetch."""

from __future__ import annotations

import contextlib
import filecmp
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tpulaunch.errors import LaunchError
from tpulaunch.files import write_whole
from tpulaunch.model.outcome import Outcome
from tpulaunch.ranges import count
from tpulaunch.remote import code_sync
from tpulaunch.remote.endings import HostEnding, name_hosts, verdict
from tpulaunch.remote.frames import Frame
from tpulaunch.remote.snapshot import Snapshot
from tpulaunch.remote.ssh import SSH_FAILED, Disconnected, Session, Transport
from tpulaunch.supervise.console import Console


class Unreachable(LaunchError):
    """It is ssh that failed, and not the job."""

    status = SSH_FAILED


@dataclass
class RemoteHost:
    index: int
    name: str
    session: Session | None = None
    python: str = ""
    address: str = ""
    position: Sequence[int] = (0, 0)
    ending: HostEnding | None = None
    ended_at: float = 0.0
    cut_off_at: float | None = None
    error: Exception | None = None
    pending_signals: list[int] = field(default_factory=list)

    def note_status(self, status: Frame) -> None:
        self.ended_at = time.monotonic()
        self.ending = status["ending"] and HostEnding.from_dict(status["ending"])


class HostGroup:
    def __init__(self, hosts: Sequence[str], transport: Transport, job: str, folder: str) -> None:
        self.remotes = [RemoteHost(index, name) for index, name in enumerate(hosts)]
        self.cancelled = threading.Event()
        self._transport, self._job, self._folder = transport, job, folder

    def close(self) -> None:
        self.cancelled.set()
        self.each(lambda remote: remote.session.close() if remote.session else None)
        self._transport.close()

    def in_background(self, task: Callable[[RemoteHost], object]) -> list[threading.Thread]:
        def guarded(remote: RemoteHost) -> None:
            try:
                task(remote)
            except (LaunchError, Disconnected, OSError) as error:
                remote.error = error

        threads = [threading.Thread(target=guarded, args=(r,), daemon=True) for r in self.remotes]
        for thread in threads:
            thread.start()
        return threads

    def each(self, task: Callable[[RemoteHost], object]) -> None:
        for thread in self.in_background(task):
            thread.join()

    def raise_errors(self) -> None:
        """Hosts that failed alike are named together."""
        groups = defaultdict(list)
        failed = [r for r in self.remotes if r.error and str(r.error) != "cancelled"]
        for remote in failed:
            groups[re.sub(r"host \S+ port", "port", str(remote.error))].append(remote)
        lines = [f"{self.name(remotes)}: {text}" for text, remotes in groups.items()]
        if lines:
            only_ssh = all(isinstance(remote.error, Disconnected) for remote in failed)
            raise (Unreachable if only_ssh else LaunchError)("\n".join(lines))

    @staticmethod
    def name(remotes: Sequence[RemoteHost]) -> str:
        return name_hosts({remote.index: remote.name for remote in remotes})

    def verdict(self) -> Outcome:
        by_time = sorted(self.remotes, key=lambda remote: remote.ended_at)
        endings = {remote.index: remote.ending for remote in by_time if remote.ending}
        return verdict(endings, [remote.name for remote in self.remotes])

    def _with_session(
        self, remote: RemoteHost, task: Callable[[Session], Any], tries: int = 3
    ) -> Any:
        """Repeats the task on a new connection if this one drops."""
        for tries_left in reversed(range(tries)):
            remote.session = remote.session or self._transport.open(
                remote.name, self.cancelled, retry=tries > 1
            )
            try:
                return task(remote.session)
            except Disconnected:
                remote.session = None
                if not tries_left:
                    raise
        raise AssertionError("unreachable")

    def _about(self, remote: RemoteHost) -> dict[str, str]:
        return {"job": f"{self._job}-host{remote.index}", "folder": self._folder}

    def set_up(
        self,
        remote: RemoteHost,
        snapshot: Snapshot | None,
        wishes: Mapping[str, Any],
        progress: Callable[[RemoteHost, str], None],
    ) -> None:
        def task(session: Session) -> None:
            remote.address = session.address
            if snapshot:
                self._upload(remote, session, snapshot, progress)
            session.send("prepare", **self._about(remote), **wishes)
            remote.python = session.finish(lambda frame: progress(remote, frame["step"]))["python"]

        try:
            self._with_session(remote, task)
        except BaseException:
            self.cancelled.set()  # The job cannot start, so the others need not keep trying.
            raise
        progress(remote, "ready")

    def _upload(
        self,
        remote: RemoteHost,
        session: Session,
        snapshot: Snapshot,
        progress: Callable[[RemoteHost, str], None],
    ) -> None:
        wanted = session.ask("compare", **self._about(remote), manifest=snapshot.manifest)["wanted"]
        if wanted:
            progress(remote, f"sending {count(len(wanted), 'file')}")
        session.send("upload", names=wanted)
        for name in wanted:
            for block in snapshot.blocks(name):
                session.send("block", block)
            session.send("block")
        session.finish()

    def start(self, remote: RemoteHost, spec: Mapping[str, Any]) -> None:
        fields = {**self._about(remote), "python": remote.python, "spec": spec}
        self._with_session(remote, lambda session: session.ask("start", **fields))

    def follow(self, remote: RemoteHost, console: Console, once: bool = False) -> None:
        """To the job's end, picking up after each break exactly where the last frame ended."""
        sinks = {
            "stdout": console.writer(False).write,
            "stderr": console.writer(True).write,
            "events": console.keep_event,
        }

        def show(frame: Frame) -> None:
            sinks[frame["stream"]](frame["data"])
            remote.position = frame["position"]

        def task(session: Session) -> Frame:
            remote.cut_off_at = None
            while remote.pending_signals:
                session.ask("signal", **self._about(remote), number=remote.pending_signals[0])
                remote.pending_signals.pop(0)
            session.send("follow", **self._about(remote), position=remote.position, once=once)
            return session.finish(show)

        while not self.cancelled.is_set():
            try:
                remote.note_status(self._with_session(remote, task, tries=1))
                return
            except Disconnected:
                if once:
                    raise
                remote.cut_off_at = remote.cut_off_at or time.monotonic()
                self.cancelled.wait(1.0)

    def signal(self, remote: RemoteHost, number: int) -> None:
        """On a session of its own, because the first is busy following."""
        if remote.ending:
            return
        try:
            with contextlib.closing(
                self._transport.open(remote.name, self.cancelled, False)
            ) as line:
                line.ask("signal", **self._about(remote), number=number)
        except Disconnected:
            remote.pending_signals.append(number)

    def check(self, remote: RemoteHost) -> None:
        about = self._about(remote)
        remote.note_status(self._with_session(remote, lambda s: s.ask("status", **about), 1))

    def download(
        self, remote: RemoteHost, kind: str, into: Path, seen: set[Path], **fields: str
    ) -> bool:
        """A file that an earlier host had too is kept beside it only if the two differ."""
        earlier = set(seen)

        def task(session: Session) -> bool:
            def save(frame: Frame) -> None:
                path = code_sync.inside(into, frame["name"]) if frame["name"] else into
                own = (
                    path.with_name(f"{path.name}.host-{remote.index}") if path in earlier else path
                )
                write_whole(own, session.blocks())
                if own != path and filecmp.cmp(own, path, shallow=False):
                    os.unlink(own)
                seen.add(path)

            session.send(kind, **self._about(remote), **fields)
            return bool(session.finish(save).get("found"))

        return bool(self._with_session(remote, task))
