"""Point XLA's compilation cache at a folder that outlives the run."""

from __future__ import annotations

import re
from pathlib import Path

from tpulaunch.host import Host
from tpulaunch.host.packages import release
from tpulaunch.plan.engine import Choice
from tpulaunch.plan.environment import Environment
from tpulaunch.plan.placement import Placement
from tpulaunch.script import Script

_JAX, _TORCH_XLA = "JAX_COMPILATION_CACHE_DIR", "XLA_PERSISTENT_CACHE_PATH"
_OWN_CACHE = (
    r".*\.(initialize_cache|set_cache_dir)"
    rf"|(?i:'({_JAX}|{_TORCH_XLA}|jax_enable_compilation_cache)')"
)
_REASON = "keeps compiled programs between runs (--no-cache turns it off)"


def configure(
    env: Environment, host: Host, script: Script, choice: Choice, placement: Placement, root: Path
) -> list[dict[str, str]]:
    """Edit `env`, and return what must also differ from process to process."""
    # Hosts with caches of their own would compile at different times, and wait on each other.
    if placement.pod or script.usage.find(_OWN_CACHE):
        return []
    if choice.engine == "jax":
        env.setdefault(_JAX, str(root / _key(host, "jax", "jaxlib")), _REASON)
    # torch_xla stores a TPU's programs from 2.2 on, but from 2.8 it cannot load them again.
    loads = (2, 2) <= release(host.frameworks.get("torch_xla")) < (2, 8)
    if not (choice.torch_xla and placement.device == "tpu" and loads) or _TORCH_XLA in env:
        return []
    if script.usage.find(r".*mat_mul_precision"):  # It is no part of a program's key.
        return []
    folder = root / _key(host, "torch_xla")  # Jobs that share a host write to different parts.
    if not choice.process_per_chip:
        env.set(
            _TORCH_XLA, str(folder / f"from-chip-{min(placement.chip_ids, default=0)}"), _REASON
        )
        return []
    env.set(_TORCH_XLA, str(folder), f"{_REASON}; each process gets a folder inside")
    return [{_TORCH_XLA: str(folder / f"process-{chip}")} for chip in placement.chip_ids]


def _key(host: Host, *packages: str) -> str:
    names = [name for name in (*packages, "libtpu", "libtpu_nightly") if name in host.frameworks]
    parts = [f"{name}-{host.frameworks[name]}" for name in names]
    return re.sub(r"[^\w.+-]", "_", "_".join([*parts, host.generation or "cpu"]))
