"""Host 0's side of one attempt: admit the hosts, pass trouble on, and give one verdict."""

from __future__ import annotations

import contextlib
import dataclasses
import hmac
import ipaddress
import socket
import threading
import time
from collections import defaultdict
from dataclasses import dataclass

from tpulaunch import network
from tpulaunch.job import Pod
from tpulaunch.pod import wire
from tpulaunch.pod.wire import Link, Message
from tpulaunch.ranges import name_all
from tpulaunch.supervise.outcome import HOST_LOST, Failure, Outcome

_MOST_STRANGERS = 64


@dataclass(frozen=True)
class Credentials:
    digest: str  # Of the job. It is no secret.
    token: str = ""  # A fan-out's secret. Without one, a host is known by its address.


@dataclass
class _Seat:
    link: Link
    facts: dict[str, str]
    outcome: Outcome | None = None
    troubled_at: float | None = None  # By this host's clock, which is the only one compared.


def host_name(pod: Pod, index: int) -> str:
    return f"host {index} ({pod.names[index]})" if pod.names[index] else f"host {index}"


def lost(pod: Pod, index: int, at: float = 0.0) -> Outcome:
    what = "was lost: it stopped answering, or its launcher was killed"
    return Outcome.of([Failure(host_name(pod, index), None, "", at, HOST_LOST, what)])


class Hub:
    def __init__(self, pod: Pod, credentials: Credentials, address: str) -> None:
        self._pod, self._credentials = pod, credentials
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server(
            (address, pod.meeting_port), family=family, backlog=1024
        )
        self._lock = threading.RLock()
        self._seats: dict[int, _Seat] = {}
        self._different: set[int] = set()
        self._announced: set[str] = set()
        self._started = False
        self._active_at = time.monotonic()
        self._room = threading.BoundedSemaphore(pod.size + _MOST_STRANGERS)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        Link(self._listener).close()
        with self._lock:
            for seat in self._seats.values():
                seat.link.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, (address, *_) = self._listener.accept()
                if self._room.acquire(blocking=False):
                    arguments = (Link(connection), address)
                    threading.Thread(target=self._serve, args=arguments, daemon=True).start()
                else:
                    connection.close()

    def _serve(self, link: Link, address: str) -> None:
        index = None
        try:
            messages = link.messages()
            if (index := self._admit(link, next(messages, {}), address)) is not None:
                for message in messages:
                    self._hear(index, link, message)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            pass  # Whoever says such things is no host of this job, or no longer one.
        finally:
            if index is not None:
                self._leave(index, link)
            link.close()
            self._room.release()

    def _admit(self, link: Link, hello: Message, address: str) -> int | None:
        index = hello["index"]
        if type(index) is not int or not 0 <= index < self._pod.size:
            return None
        facts = {str(key): str(value) for key, value in hello["facts"].items()}
        if not self._is_host(index, str(hello["token"]), address):
            link.send("refused", why="it belongs to another run, or does not know this address")
            return None
        with self._lock:
            if self._started:
                link.send("refused", why="it is running another launch")
                return None
            if hello["digest"] != self._credentials.digest:
                self._different.add(index)
                link.send("refused", why="its script differs from this host's")
                return None
            if earlier := self._seats.get(index):
                earlier.link.send("replaced")
            self._different.discard(index)
            self._seats[index] = _Seat(link, facts)
            if len(self._seats) == self._pod.size:
                self._started = True
                self._tell_all("go", differences=self._differences())
        return index

    def _is_host(self, index: int, token: str, address: str) -> bool:
        if self._credentials.token:
            return hmac.compare_digest(token.encode(), self._credentials.token.encode())
        if address == self._listener.getsockname()[0]:
            return True
        if name := self._pod.names[index]:
            return address in network.addresses_of(name)
        return ipaddress.ip_address(address).is_private  # Nothing lists another slice's hosts.

    def _differences(self) -> list[str]:
        lines = []
        for fact in sorted({fact for seat in self._seats.values() for fact in seat.facts}):
            hosts = defaultdict(list)
            for index, seat in sorted(self._seats.items()):
                hosts[seat.facts.get(fact, "none")].append(index)
            if len(hosts) > 1:
                parts = (f"{value} on {name_all('host', at)}" for value, at in hosts.items())
                lines.append(f"the hosts differ in {fact}: {'; '.join(parts)}"[:1000])
        return lines

    def _hear(self, index: int, link: Link, message: Message) -> None:
        with self._lock:
            seat, now = self._seats.get(index), time.monotonic()
            if not seat or seat.link is not link:
                return
            if message["type"] == "ping":
                self._active_at = max(self._active_at, now - float(message["quiet"]))
                missing = [] if self._started else sorted({*range(self._pod.size)} - {*self._seats})
                different = sorted(self._different)
                link.send("pong", quiet=now - self._active_at, missing=missing, different=different)
            elif self._started and message["type"] == "trouble":
                self._trouble(seat, str(message["kind"]))
            elif self._started and message["type"] == "done":
                self._finish(seat, wire.decode_outcome(message["outcome"]))

    def _leave(self, index: int, link: Link) -> None:
        with self._lock:
            seat = self._seats.get(index)
            if not seat or seat.link is not link:
                return
            if not self._started:
                del self._seats[index]
            elif not seat.outcome:
                self._trouble(seat, "lost")
                self._finish(seat, lost(self._pod, index))

    def _trouble(self, seat: _Seat, kind: str) -> None:
        seat.troubled_at = seat.troubled_at or time.monotonic()
        if kind not in self._announced and kind in ("failed", "hung", "interrupted", "lost"):
            self._announced.add(kind)
            self._tell_all("trouble", kind=kind)

    def _finish(self, seat: _Seat, outcome: Outcome) -> None:
        seat.outcome = outcome
        if all(each.outcome for each in self._seats.values()):
            # Host 0 hears last, because it closes this hub as soon as it has.
            self._tell_all("verdict", outcome=wire.encode_outcome(self._verdict()))

    def _verdict(self) -> Outcome:
        troubled = [seat for seat in self._seats.values() if seat.troubled_at and seat.outcome]
        troubled.sort(key=lambda seat: seat.troubled_at or 0)
        outcomes = [seat.outcome for seat in troubled if seat.outcome]
        failures = [
            dataclasses.replace(failure, time=order)
            for order, failure in enumerate(each for at in outcomes for each in at.failures)
        ]
        if outcomes and outcomes[0].state == "interrupted":
            return outcomes[0]
        if failures:
            return Outcome.of(failures)
        return next((each for each in outcomes if each.status), Outcome("succeeded", 0))

    def _tell_all(self, message: str, **fields: object) -> None:
        for _, seat in sorted(self._seats.items(), reverse=True):
            seat.link.send(message, **fields)
