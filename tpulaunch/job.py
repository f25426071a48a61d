"""What the launcher tells the worker. Plain data, because the two may be different Pythons."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class Target:
    """The code to run, and how Python should see it."""

    path: str
    argv0: str
    sys_path: list[str]  # Goes in front of sys.path.
    module: str | None = None  # Its dotted name, when it runs as part of a package or by -m.
    function: str | None = None  # Called after the top level has run.


@dataclass(frozen=True)
class Job:
    engine: str
    target: Target
    args: list[str]
    device: str  # "tpu", "simulated" or "cpu"
    runtime: str = "pjrt"
    spawns_itself: bool = False
    processes: int = 1
    threads: int = 1  # Ranks in each process.
    process_env: list[dict[str, str]] = field(default_factory=list)  # By local index.
    imports: list[str] = field(default_factory=list)  # `module` or `module:name`, in order.
    preload: bool = False
    accelerate_config: str | None = None
    broadcast_weights: bool = False
    unfuse_optimizer: bool = False
    overruled_writes: dict[str, str] = field(default_factory=dict)
    script_removes: list[str] = field(default_factory=list)

    # Filled in by the door and the supervisor.
    parcel: int | None = None  # An open file with a notebook's code, which stands for the target.
    shown_ranks: list[int] | None = None
    terminal_size: list[int] | None = None  # Columns and rows, when output goes to a terminal.
    merge_streams: bool = False

    @property
    def ranks(self) -> int:
        return self.processes * self.threads

    @property
    def replicates(self) -> bool:
        """Whether tpulaunch runs the script once on each device."""
        return self.engine in ("xmp", "accelerate")

    @property
    def driver_is_rank(self) -> bool:
        """Whether the job's first process is its only one."""
        return not self.replicates and not self.spawns_itself

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Job:
        fields = json.loads(data)
        return cls(**{**fields, "target": Target(**fields["target"])})
