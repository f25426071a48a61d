"""The options of a launch. Every door builds this one record, from text or from Python values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tpulaunch import flags
from tpulaunch.errors import LaunchError
from tpulaunch.flags import option, switch
from tpulaunch.hardware import SliceType

ENGINES = ("auto", "xmp", "spmd", "accelerate", "jax", "python")
RUNTIMES = ("auto", "pjrt", "xrt")


# fmt: off
@dataclass(frozen=True)
class RepairOptions:
    engine: str = option("auto", flags.one_of(*ENGINES), "NAME", ", ".join(ENGINES))
    runtime: str = option("auto", flags.one_of(*RUNTIMES), "NAME", ", ".join(RUNTIMES))
    env: Mapping[str, str] = option(
        {}, flags.read_variables, "K[=V]", "set a variable, above every repair; repeats")


@dataclass(frozen=True)
class HostOptions(RepairOptions):
    """What each host needs in order to run its part, wherever the launch came from."""

    accelerate_config: str | None = option(
        None, flags.read_text, "FILE", "use this in place of accelerate's default config")
    simulate: SliceType | None = option(
        None, flags.read_type, "TYPE", "rehearse a slice, such as v5e-8, on CPU")
    require_tpu: bool = switch("refuse to run without a TPU")
    fix_args: bool = switch("rewrite script arguments that fail on a TPU")
    no_preload: bool = switch("let each rank import its libraries for itself")
    no_cache: bool = switch("do not keep XLA's compilation cache")
    quiet: bool = switch("print only the job's output, warnings and failures")

    ranks: tuple[int, ...] | None = option(
        (0,), flags.read_ranks, "LIST", "whose output to show: all, or such as 0,2-3 (default 0)")
    max_restarts: int = option(0, flags.read_count, "N", "restart a failed job up to N times")
    hang_timeout: float = option(
        0.0, flags.read_seconds, "SECONDS", "after this long a silence, show every stack and fail")
    grace: float = option(
        30.0, flags.read_seconds, "SECONDS", "time to checkpoint after a stop signal (default 30)")

    this_host_only: bool = switch("use this host of a pod alone")
    join_timeout: float = option(
        600.0, flags.read_seconds, "SECONDS", "wait for the other hosts (default 600; 0: never)")


@dataclass(frozen=True)
class SetupOptions:
    """How to make a host ready for the job."""

    python: str | None = option(
        None, flags.read_text, "VERSION|PATH", "the job's Python on each host")
    requirements: str | None = option(
        None, flags.read_text, "FILE", "install these in an environment of the job's own")
    setup: str | None = option(
        None, flags.read_text, "CMD", "a shell command for each host, run again when it changes")


@dataclass(frozen=True)
class Options(SetupOptions, HostOptions):
    dry_run: bool = switch("show the plan and start nothing")
    detach: bool = switch("run in the background, and survive logout")
    json: bool = switch("print JSON, with --dry-run or --detach")

    hosts: str | None = option(
        None, flags.read_text, "A,B|FILE", "start the job on these hosts, over ssh")
    all_hosts: bool = switch("from one host of a pod, start the job on all of them")
    ssh_config: str | None = option(None, flags.read_text, "FILE", "in place of ~/.ssh/config")
    fetch: tuple[str, ...] = option(
        (), flags.read_texts, "PATH", "bring this back from the hosts at the end; repeats")
    # fmt: on

    @property
    def remote(self) -> bool:
        return bool(self.hosts or self.all_hosts)

    def __post_init__(self) -> None:
        for first, second in _EXCLUSIVE:
            if getattr(self, first) and getattr(self, second):
                raise LaunchError(f"{flags.flag(first)} excludes {flags.flag(second)}. Drop one.")
        for name in ("python", "requirements", "setup", "ssh_config", "fetch"):
            if getattr(self, name) and not self.remote:
                raise LaunchError(
                    f"{flags.flag(name)} is for a job on other hosts. Add --hosts, or drop it."
                )


_EXCLUSIVE = (
    ("simulate", "require_tpu"),
    ("hosts", "all_hosts"),
    ("all_hosts", "this_host_only"),
)
