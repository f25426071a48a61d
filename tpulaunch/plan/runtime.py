"""Select torch_xla's runtime, PJRT or XRT, and configure it."""

from __future__ import annotations

from tpulaunch.errors import LaunchError
from tpulaunch.host import Host
from tpulaunch.host.packages import LIBPYTHON, runtimes_of
from tpulaunch.plan.engine import Choice
from tpulaunch.plan.environment import Environment

_XRT_LOCAL_SERVICE = "localservice;0;localhost:51011"
_TPU_NODE_CORES = 8


def select(host: Host, choice: Choice, requested: str, on_tpu: bool) -> str:
    version = host.frameworks.get("torch_xla")
    if requested == "xrt" and not choice.torch_xla:
        raise LaunchError("Only torch_xla jobs can use XRT. Drop --runtime xrt.")
    runtime = (host.runtime if choice.torch_xla else "pjrt") if requested == "auto" else requested
    if choice.torch_xla and version and runtime not in runtimes_of(version):
        raise LaunchError(
            f"torch_xla {version} has no {runtime.upper()} runtime (PJRT came with 1.13, and XRT "
            "went with 2.1). Drop --runtime."
        )
    if on_tpu and host.remote_node and runtime == "pjrt" and choice.torch_xla:
        raise LaunchError(
            f"The TPU at {host.remote_node} is a TPU Node, which only the XRT of torch_xla 2.0 and "
            "older can reach. Move to a TPU VM; or, if that address is a leftover, unset it."
        )
    if runtime == "xrt" and choice.engine == "torchrun":
        raise LaunchError("torchrun needs PJRT. Pass --runtime pjrt, or --engine xmp.")
    if on_tpu and runtime == "xrt" and host.hosts > 1:
        raise LaunchError(
            "XRT on several hosts needs torch_xla's own xla_dist. "
            "Upgrade to torch_xla 2.1 or later, or pass --runtime pjrt."
        )
    return runtime


def configure_pjrt(env: Environment, on_tpu: bool) -> None:
    for name in [name for name in env.values if name.startswith("XRT_")]:
        env.unset(name, "it configures XRT, and the job runs on PJRT")
    if not on_tpu:
        env.setdefault("PJRT_DEVICE", "CPU", "the job has no TPU")
    elif not (env.get("PJRT_DEVICE") or "").startswith("TPU"):
        env.set("PJRT_DEVICE", "TPU", "so that torch_xla cannot fall back to CPU")


def configure_xrt(env: Environment, host: Host, devices: int, on_tpu: bool) -> None:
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


def xrt_devices(host: Host, chips: int) -> int:
    generation = host.bus.generation
    return chips * generation.threads_per_process if generation else _TPU_NODE_CORES


def help_torch_xla_load(env: Environment, host: Host, on_tpu: bool) -> None:
    if folder := host.libpython_folder:
        paths = ":".join(filter(None, [env.get("LD_LIBRARY_PATH"), folder]))
        env.set("LD_LIBRARY_PATH", paths, f"torch_xla needs {LIBPYTHON}, which is there")
    if on_tpu and {"tensorflow", "tensorflow_tpu"} & host.frameworks.keys():
        reason = "transformers would import TensorFlow, which takes the TPU"
        env.setdefault("USE_TF", "0", reason)
        env.setdefault("USE_TORCH", "1", "older transformers drop torch when only USE_TF is set")
