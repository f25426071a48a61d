"""Which hosts run this job together."""

from __future__ import annotations

from tpulaunch.errors import LaunchError
from tpulaunch.host import Host
from tpulaunch.host.variables import parse_index
from tpulaunch.model.environment import Environment
from tpulaunch.model.job import Pod


def of_slice(host: Host, env: Environment) -> Pod | None:
    tpu = host.slice
    if tpu.hosts * tpu.count == 1:
        return None
    if tpu.count > 1 and not (tpu.coordinator and tpu.index < tpu.count):
        raise LaunchError(
            f"MEGASCALE_NUM_SLICES is {tpu.count}, but MEGASCALE_COORDINATOR_ADDRESS or "
            "MEGASCALE_SLICE_ID does not fit it. Set all three, or pass --this-host-only."
        )
    first = tpu.index * tpu.hosts
    names = [""] * (tpu.hosts * tpu.count)
    if tpu.hosts > 1:  # A slice of one host calls it localhost.
        names[first : first + tpu.hosts] = tpu.hostnames
    if tpu.count > 1:
        names[0] = tpu.coordinator or ""
    port = parse_index(env.get("TPULAUNCH_PORT")) or Pod.rendezvous_port
    return Pod(len(names), first + (tpu.worker_id or 0), names, port)


def check_started_whole(pod: Pod | None, started: Pod | None) -> None:
    if pod and started and pod.size != started.size:
        raise LaunchError(
            f"This TPU has {pod.size} hosts, and the job was started on {started.size}. "
            "Name them all, or add --this-host-only."
        )
