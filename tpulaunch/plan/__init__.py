"""Turn a host, a script and options into a `Plan`. Nothing here touches the machine."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tpulaunch.errors import LaunchError
from tpulaunch.host import Host
from tpulaunch.job import Job, Pod
from tpulaunch.options import Options
from tpulaunch.plan import accelerate_config, advice, arguments, cache, engine, lifting
from tpulaunch.plan.engine import Choice
from tpulaunch.plan.environment import Environment
from tpulaunch.plan.model import Change, Notice, Plan
from tpulaunch.plan.placement import Placement, place
from tpulaunch.script import Script

__all__ = ["Change", "Notice", "Plan", "make_plan", "plan_repairs"]


def make_plan(
    host: Host,
    script: Script,
    options: Options,
    environ: Mapping[str, str],
    cache_root: Path | None = None,
    group: Pod | None = None,
    taken: Mapping[int, str] | None = None,
    read_config: Callable[[], Mapping[str, Any]] = dict,  # accelerate's, if that is the engine.
) -> Plan:
    env = Environment(environ, options.env)
    choice = engine.choose(script, env, host, options.engine)
    if options.accelerate_config and choice.engine != "accelerate":
        raise LaunchError(
            f"--accelerate-config would be ignored: the engine is {choice.engine}, because "
            f"{choice.reason}. Drop it, or add --engine accelerate."
        )
    if script.sent and host.chips:
        for name in ("PJRT_DEVICE", "JAX_PLATFORMS"):
            if (env.get(name) or "").lower() == "cpu":
                env.unset(name, "it keeps the caller off the chips, but the ranks need them")
    history = lifting.lift(env, script.preamble) if choice.process_per_chip else [{}]
    if choice.engine == "spmd" and not script.usage.find(engine.ENABLES_SPMD):
        env.set("XLA_USE_SPMD", "1", "the script does not turn SPMD on itself")

    placement = place(env, host, choice, options, group, taken)
    notices = [*placement.notices, *advice.review(script, choice, placement)]
    if choice.replicates and placement.device == "tpu":
        notices += lifting.late_writes(env, script.preamble, host.frameworks.get("torch"))

    meant_for_xla = choice.torch_xla and placement.device in ("tpu", "simulated")
    args = list(script.args)
    if meant_for_xla:
        args, said = arguments.review(script, host.frameworks, options)
        notices += said
    if meant_for_xla and choice.engine == "accelerate" and "accelerate" in host.frameworks:
        config, hosts = read_config(), placement.pod.size if placement.pod else 1
        ranks = placement.processes * placement.threads * hosts
        notices += accelerate_config.set_aside(config, ranks, hosts)
        if placement.device == "tpu":
            accelerate_config.export_bf16(env, config)

    cache_env = []
    if cache_root and not options.no_cache:
        cache_env = cache.configure(env, host, script, choice, placement, cache_root)
    per_process = itertools.zip_longest(
        placement.process_env, cache_env, fillvalue=dict[str, str]()
    )
    job = Job(
        engine=choice.engine,
        target=script.target,
        args=args,
        device=placement.device,
        on_xla=placement.on_xla,
        debug=options.debug,
        runtime=placement.runtime,
        pod=placement.pod,
        spawns_itself=choice.spawns_itself,
        processes=placement.processes,
        threads=placement.threads,
        process_env=[chips | caches for chips, caches in per_process],
        imports=_imports(script, choice, placement),
        # TorchTPU loads with torch, and is not known to survive a fork.
        preload=placement.processes > 1 and not (options.no_preload or choice.torch_tpu),
        accelerate_config=options.accelerate_config,
        versions=dict(host.frameworks),
        meant_for_xla=meant_for_xla,
        remedies=meant_for_xla and not options.no_remedies,
        compare_weights=meant_for_xla and _may_start_unequal(script, placement, options),
        variables_at_start=lifting.as_unlifted(env, history),
        variables_at_import=lifting.at_imports(env, history, script.preamble),
        overruled_writes=lifting.overruled(env, script.preamble),
        script_removes=lifting.removed(script.preamble),
    )
    asks_for_tpu = choice.uses_tpu or options.require_tpu or options.chips_wanted
    needs_tpu = placement.device == "tpu" and bool(asks_for_tpu)
    changes, ids = env.changes(), placement.chip_ids
    return Plan(job, choice.reason, placement.machine, env.values, changes, notices, ids, needs_tpu)


def _may_start_unequal(script: Script, placement: Placement, options: Options) -> bool:
    """Where ranks are threads, tpulaunch broadcasts their weights."""
    threads = (
        options.simulate.generation.threads_per_process if options.simulate else placement.threads
    )
    return placement.processes > 1 and threads == 1 and not advice.broadcasts(script)


def _imports(script: Script, choice: Choice, placement: Placement) -> list[str]:
    """The script's libraries in its own order, then those that the engine adds to every rank."""
    imports = list(script.preamble.imports)
    if choice.engine == "accelerate" and placement.device != "tpu":
        imports = [name for name in imports if not name.startswith("torch_xla")]
    elif choice.replicates and placement.on_xla:
        imports.append("torch_xla.distributed.xla_multiprocessing")
    return list(dict.fromkeys(imports))


def plan_repairs(
    host: Host, options: Options, environ: Mapping[str, str]
) -> tuple[list[Change], list[Notice]]:
    """The repairs alone, for people who start `options.engine` themselves."""
    env = Environment(environ, options.env)
    choice = Choice.named(
        "xmp" if options.engine == "auto" else options.engine, "", host.frameworks
    )
    if choice.engine == "spmd":
        env.set("XLA_USE_SPMD", "1", "the engine is spmd")
    placement = place(env, host, choice, options)
    if choice.torch_xla and any("TPU_VISIBLE_CHIPS" in each for each in placement.process_env):
        raise LaunchError(
            "xmp.spawn cannot give each process its own chip out of TPU_VISIBLE_CHIPS or "
            "TPU_VISIBLE_DEVICES. Start the script with `tpulaunch run`, or unset the variable."
        )
    return env.changes(), placement.notices
