"""XRT, the runtime of torch_xla 2.0 and older."""

from __future__ import annotations

from tpulaunch.host import Host
from tpulaunch.model.environment import Environment

_XRT_LOCAL_SERVICE = "localservice;0;localhost:51011"
_TPU_NODE_CORES = 8


def configure(env: Environment, host: Host, devices: int, on_tpu: bool) -> None:
    env.unset("PJRT_DEVICE", "it selects PJRT, and the job runs on XRT")
    if not on_tpu:
        device = "CPU:0;/job:localservice/replica:0/task:0/device:XLA_CPU:0"
        env.unset("XRT_TPU_CONFIG", "the job has no TPU")
        env.setdefault("XRT_DEVICE_MAP", device, "XRT on CPU")
        env.setdefault("XRT_WORKERS", "localservice:0;grpc://localhost:51011", "XRT on CPU")
        return
    for name in ("XRT_DEVICE_MAP", "XRT_WORKERS"):
        env.unset(name, "it would take the place of XRT_TPU_CONFIG")
    if host.remote_node:
        env.set("XRT_TPU_CONFIG", f"tpu_worker;0;{host.remote_node}", "XRT on a TPU Node")
    elif not (env.get("XRT_TPU_CONFIG") or "").startswith("localservice;0;"):
        env.set("XRT_TPU_CONFIG", _XRT_LOCAL_SERVICE, "XRT on a TPU VM")
    env.set("TPU_NUM_DEVICES", str(devices), "XRT starts this many processes")


def devices(host: Host, chips: int) -> int:
    generation = host.bus.generation
    return chips * generation.threads_per_process if generation else _TPU_NODE_CORES
