"""`ps`, `logs` and `stop` for a job on other hosts whose client has gone."""

from __future__ import annotations

import signal
import sys
import time

from tpulaunch.pod import client
from tpulaunch.pod.fanout import Fanout
from tpulaunch.supervise.console import Console, Screen, file_sink
from tpulaunch.supervise.logfile import LogFile
from tpulaunch.supervise.records import Record
from tpulaunch.supervise.stopping import StopRequests


def state(record: Record) -> str:
    with client.reconnect(record) as fleet:
        return client.ask_hosts(record, fleet)


def logs(record: Record, follow: bool) -> None:
    """From the beginning, as the hosts have kept it. Ctrl-C leaves the job running."""
    console, stop = Console(Screen(file_sink(1)), LogFile(None)), StopRequests()
    try:
        with client.reconnect(record) as fleet, stop.listening():
            if not follow:
                fleet.each(lambda remote: fleet.follow(remote, console, once=True))
                fleet.raise_errors()
                return
            ending = Fanout(fleet, console, stop).watch(detach_on_signal=True)
            if ending["state"] != "detached":
                record.amend(outcome=client.as_outcome(ending), transcript_incomplete=True)
            if report := ending.get("report"):
                console.say(report)
    finally:
        console.close()


def stop(record: Record) -> None:
    with client.reconnect(record) as fleet:
        fleet.each(lambda remote: fleet.signal(remote, signal.SIGTERM))
        while client.ask_hosts(record, fleet) == "running":
            time.sleep(0.2)
        if silent := [remote for remote in fleet.remotes if remote.error]:
            print(f"tpulaunch: warning: cannot reach {fleet.name(silent)}", file=sys.stderr)
