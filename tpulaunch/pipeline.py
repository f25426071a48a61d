"""The path that every door takes: observe, plan, check."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from tpulaunch.errors import LaunchError
from tpulaunch.host import Host, observe
from tpulaunch.job import Pod
from tpulaunch.options import Options
from tpulaunch.plan import Plan, make_plan
from tpulaunch.ranges import count, name_all
from tpulaunch.script import Script
from tpulaunch.supervise.peers import Peers
from tpulaunch.supervise.storage import cache_folder


def working_folder() -> Path:
    try:
        return Path.cwd()
    except OSError:
        raise LaunchError("The working folder no longer exists. cd to one that does.") from None


def prepare(
    script: Script, options: Options, environ: Mapping[str, str], group: Pod | None = None
) -> tuple[Host, Plan]:
    if options.accelerate_config and not os.path.isfile(options.accelerate_config):
        raise LaunchError(
            f"--accelerate-config {options.accelerate_config}: no such file. "
            "`accelerate config` writes one."
        )
    host = observe({**environ, **options.env})
    plan = make_plan(host, script, options, environ, cache_folder(environ), group)
    if options.ranks and min(options.ranks) >= plan.job.all_ranks:
        raise LaunchError(
            f"--ranks names {name_all('rank', options.ranks)}, but the job has "
            f"{count(plan.job.all_ranks, 'rank')}, counted from 0."
        )
    return host, plan


def simulated_pod(options: Options) -> Pod | None:
    """Host 0 of a rehearsal that takes several launchers."""
    hosts = options.simulate.hosts if options.simulate and not options.this_host_only else 1
    return Pod(hosts, 0, ["127.0.0.1"] * hosts) if hosts > 1 else None


def peers(host: Host, plan: Plan, options: Options) -> Peers:
    if not plan.job.pod:
        return Peers()
    from tpulaunch.pod.member import peers_of

    return peers_of(plan.job, options, host.frameworks)


def refuse_if_doomed(host: Host, plan: Plan) -> None:
    if plan.job.device == "tpu":
        from tpulaunch.diagnose.checks import certain_to_fail

        if findings := certain_to_fail(host, plan):
            reasons = "\n".join(finding.render() for finding in findings)
            raise LaunchError(f"This launch would fail.\n{reasons}")
