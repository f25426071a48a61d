"""The path that every entry point takes: observe, plan, claim the chips, check, run."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tpulaunch.errors import LaunchError
from tpulaunch.host import Host, observe
from tpulaunch.host.accelerate_config import read_config
from tpulaunch.model.job import RESTARTS, Device, Pod
from tpulaunch.options.fields import build, chosen
from tpulaunch.options.groups import JobOptions
from tpulaunch.plan import Plan, chips, fallbacks, make_plan
from tpulaunch.ranges import count, name_all
from tpulaunch.records import learned
from tpulaunch.records.folders import cache_folder
from tpulaunch.script import Script
from tpulaunch.supervise.peers import Peers
from tpulaunch.supervise.run import Run


@dataclass(frozen=True)
class Launch:
    host: Host
    plan: Plan
    options: JobOptions
    environ: Mapping[str, str]
    replan: Callable[[str, str], Plan]  # For another engine, when the job asks for ranks.

    def open_run(
        self,
        prints_report: bool = True,
        token: str = "",
        secret_names: Container[str] = (),
        restarted: bool = False,
    ) -> Run:
        """`token` is a fan-out's, for the hosts' rendezvous."""
        if self.plan.needs_tpu:
            from tpulaunch.diagnose.checks import certain_to_fail

            if findings := certain_to_fail(self.host, self.plan):
                reasons = "\n".join(finding.render() for finding in findings)
                raise LaunchError(f"This launch would fail.\n{reasons}")
        frameworks, peers = self.host.frameworks, Peers()
        if self.plan.job.pod:
            from tpulaunch.rendezvous.client import peers_of

            peers = peers_of(self.plan.job, self.options, frameworks, token)
        return Run(
            self.plan,
            self.options,
            frameworks,
            self.environ,
            peers,
            prints_report,
            secret_names,
            restarted or self.environ.get(RESTARTS, "0") != "0",
            self.replan,
        )


def working_folder() -> Path:
    try:
        return Path.cwd()
    except OSError:
        raise LaunchError("The working folder no longer exists. cd to one that does.") from None


@contextlib.contextmanager
def prepare(
    script: Script,
    options: JobOptions,
    group: Pod | None = None,
    dry_run: bool = False,
    has_chips: bool = False,  # The run of a shell script has claimed them for this one.
) -> Iterator[Launch]:
    """The job's chips are its own until the block ends."""
    options = _with_what_the_command_sets(script, options)
    if options.accelerate_config and not os.path.isfile(options.accelerate_config):
        raise LaunchError(
            f"--accelerate-config {options.accelerate_config}: no such file. "
            "`accelerate config` writes one."
        )
    environ = dict(os.environ)
    host, group = observe({**environ, **options.env}), group or _rehearsed_pod(options)
    cache = cache_folder(environ)
    config = functools.partial(read_config, options.accelerate_config, {**environ, **options.env})
    # Hosts that remembered different engines would never meet.
    is_alone = not (host.in_pod or (group and group.size > 1))
    remembers = is_alone and not (script.sent or script.target.program)

    def plan_around(script: Script, taken: Mapping[int, str]) -> Launch:
        plan = make_plan(host, script, options, environ, cache, group, taken, config)
        may_grow = script.target.program or (plan.job.may_ask_for_ranks and script.usage.doubt)
        if not may_grow and options.ranks and min(options.ranks) >= plan.job.all_ranks:
            raise LaunchError(
                f"--ranks names {name_all('rank', options.ranks)}, but the job has "
                f"{count(plan.job.all_ranks, 'rank')}, counted from 0."
            )
        own = replace(options, ranks=()) if script.target.program and is_alone else options
        own = fallbacks.unsupervised(own) if script.target.is_shell else own
        return Launch(host, plan, own, environ, replan)

    def claim(script: Script) -> Launch:
        launch = plan_around(script, {})
        if has_chips or not _needs_claims(launch):
            return launch
        from tpulaunch.supervise.claims import Claims

        claims = held.enter_context(Claims(host))
        with claims.turn():
            launch = plan_around(script, claims.taken()) if options.chips_wanted else launch
            if not dry_run and not claims.take(launch.plan.chip_ids):
                raise chips.none_free(claims.taken(), "chip" if host.chips else "GPU")
        return launch

    def replan(engine: str, what: str) -> Plan:
        if remembers:
            learned.remember(script, environ, engine, what)
        held.close()
        return claim(replace(script, wants=(engine, what))).plan

    with contextlib.ExitStack() as held:
        yield claim(replace(script, wants=learned.recall(script, environ) if remembers else None))


def _with_what_the_command_sets(script: Script, options: JobOptions) -> JobOptions:
    """tpulaunch's own options outrank another launcher's."""
    if not (script.env or script.launcher):
        return options
    theirs = dict(script.launcher.options if script.launcher else {})
    if options.chips_wanted:
        theirs.pop("chips", None)
    return build(JobOptions, {**theirs, **chosen(options), "env": {**script.env, **options.env}})


def _needs_claims(launch: Launch) -> bool:
    """A plain script may never open a chip, and a pod's rendezvous lets a newer launch take over."""
    job = launch.plan.job
    may_not = launch.plan.choice.engine.plain or (
        job.device is Device.TPU and not launch.plan.needs_tpu
    )
    sure_to_open_them = not may_not and not job.pod and os.access("/dev/shm", os.W_OK)
    return bool(launch.plan.chip_ids and (launch.options.chips_wanted or sure_to_open_them))


def _rehearsed_pod(options: JobOptions) -> Pod | None:
    """Host 0 of a rehearsal that takes several launchers."""
    if not options.simulate or options.this_host_only or options.chips_wanted:
        return None
    return Pod(options.simulate.hosts, 0, ["127.0.0.1"] * options.simulate.hosts)
