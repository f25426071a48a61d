"""What a job that runs once needs, should it turn out to be another kind than its source shows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tpulaunch.engines import Choice
from tpulaunch.engines.python import SpawningPython
from tpulaunch.errors import LaunchError
from tpulaunch.frameworks.base import CacheSite
from tpulaunch.frameworks.jax import JAX
from tpulaunch.frameworks.torch_xla import TORCH_XLA
from tpulaunch.host import Host
from tpulaunch.model.environment import Environment
from tpulaunch.model.hardware import Share
from tpulaunch.model.job import Device, Pod
from tpulaunch.options.fields import chosen
from tpulaunch.options.groups import JobOptions
from tpulaunch.plan.placement import place
from tpulaunch.script import Script


def if_it_spawns(
    host: Host,
    options: JobOptions,
    planned: Environment,
    group: Pod | None,
    taken: Mapping[int, str] | None,
) -> dict[str, Any] | None:
    if "torch_xla" not in host.frameworks:
        return None
    env = Environment(planned.inherited, options.env)
    try:
        placement = place(env, host, Choice(SpawningPython(), TORCH_XLA, ""), options, group, taken)
    except LaunchError:
        return None
    names = dict.fromkeys(change.name for each in (env, planned) for change in each.changes())
    changes = {name: env.get(name) for name in names if env.get(name) != planned.get(name)}
    layout = ("processes", "threads", "process_env", "on_xla", "runtime")
    job = {name: getattr(placement, name) for name in layout}
    job["meant_for_xla"] = placement.device in (Device.TPU, Device.REHEARSAL)
    job["remedies"] = job["meant_for_xla"] and not options.no_remedies
    return {"changes": changes, "job": job}


def if_it_starts_jax(
    host: Host, script: Script, planned: Environment, site: CacheSite | None
) -> dict[str, str | None]:
    if "jax" not in host.frameworks:
        return {}
    env = Environment(planned.values, planned.given)
    if host.chips:
        JAX.on_tpu(env, host, Share(()), per_device=False)
    if site:
        JAX.keep_cache(env, host, script, site)
    return {each.name: each.new for each in env.changes() if each.name not in planned.given}


def unsupervised(options: JobOptions) -> JobOptions:
    """A shell script runs once, so its commands get these. Another program keeps them."""
    return replace(options, max_restarts=0, on_restart=None, hang_timeout=0.0)


def for_inner_commands(script: Script, options: JobOptions) -> dict[str, Any]:
    inner = options if script.target.is_shell else unsupervised(options)
    passed = chosen(replace(inner, chips=None, chip_ids=None, debug=False))
    return {"options": passed | {"env": list(options.env)}, "has_chips": bool(options.chips_wanted)}
