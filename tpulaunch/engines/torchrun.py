"""A rank on each device, through torchrun."""

from tpulaunch.engines.base import IMPOSED, Choice, Clues, Engine
from tpulaunch.engines.xmp import Xmp
from tpulaunch.errors import LaunchError
from tpulaunch.frameworks import Framework
from tpulaunch.frameworks.torch_tpu import TORCH_TPU, use_of_torch_tpu
from tpulaunch.frameworks.torch_xla import TORCH_XLA, USES_XLA_BACKEND
from tpulaunch.host import Host
from tpulaunch.model.job import Start

_PROCESS_GROUP = r"torch\.distributed\.(.+\.)?init_(process_group|device_mesh)"
_SPAWNS = r"(torch\.)?multiprocessing\.(.+\.)?(spawn|start_processes)"


class Torchrun(Engine):
    name = driver = "torchrun"
    start, framework, package = Start.PER_DEVICE, Framework(), "torch"
    elastic = True

    def recognise(self, clues: Clues) -> Choice | None:
        group = clues.find(_PROCESS_GROUP, reached_only=True)
        if not group or clues.find(_SPAWNS, reached_only=True) or clues.find("def _mp_fn"):
            return None
        if use_of_torch_tpu(clues.script, clues.host):
            return Choice(self, TORCH_TPU, f"it uses {group}")
        if not clues.find_framework(USES_XLA_BACKEND):
            return Choice(self, self.framework, f"it uses {group}")
        if obstacle := _obstacle_to_xla(clues.host):
            return Choice(Xmp(), TORCH_XLA, f"it uses {group}, and {obstacle}")
        return Choice(self, TORCH_XLA, f"it uses {group}")

    def impose(self, host: Host, found: Choice | None) -> Choice:
        if not found:  # With no script to read, what is installed decides.
            return Choice(self, TORCH_TPU if "torch_tpu" in host.frameworks else TORCH_XLA, IMPOSED)
        if not found.framework.torch_xla:
            return Choice(
                self, TORCH_TPU if found.framework is TORCH_TPU else self.framework, IMPOSED
            )
        if obstacle := _obstacle_to_xla(host):
            raise LaunchError(f"{obstacle}. Use --engine xmp, where xla:// works too.")
        return Choice(self, TORCH_XLA, IMPOSED)


def _obstacle_to_xla(host: Host) -> str | None:
    if host.bus.generation and host.bus.generation.threads_per_process > 1:
        return f"torchrun cannot run the two threads of a {host.generation} chip"
    return None
