"""A rank on each device, through torch_xla's `xmp.spawn`."""

from tpulaunch.engines.base import Choice, Clues, Engine
from tpulaunch.frameworks.torch_tpu import use_of_torch_tpu
from tpulaunch.frameworks.torch_xla import IN_TORCH_XLA, TORCH_XLA
from tpulaunch.model.job import Start

_DATA_PARALLEL = (
    rf"{IN_TORCH_XLA}((get|get_local|global|local|is_master)_ordinal|(xrt_)?world_size|optimizer_step"
    r"|all_reduce|all_gather|all_to_all|reduce_scatter|reduce_gradients|mesh_reduce|rendezvous"
    r"|collective_\w+|broadcast_master_param|xla_backend"
    r"|XlaFullyShardedDataParallel|ZeroRedundancyOptimizer)|def _mp_fn|'xla://'"
)


class Xmp(Engine):
    name = driver = "xmp"
    start, framework, package = Start.PER_DEVICE, TORCH_XLA, "torch_xla"

    def recognise(self, clues: Clues) -> Choice | None:
        if not (use := clues.find(_DATA_PARALLEL)) or use_of_torch_tpu(clues.script, clues.host):
            return None
        return Choice(
            self, TORCH_XLA, f"it {'has' if use.name.startswith('def ') else 'uses'} {use}"
        )
