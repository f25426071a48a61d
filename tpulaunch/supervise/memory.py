"""Tell the kernel's out-of-memory kill from any other SIGKILL."""

from __future__ import annotations

import re
from pathlib import Path

from tpulaunch.host.pci import read_value


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes the kernel has killed for memory: in this cgroup, else on the machine."""
    cgroups = root / "sys/fs/cgroup"
    counters = []
    for line in read_value(root / "proc/self/cgroup").splitlines():
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if controllers == "":
            counters.append(cgroups / path.lstrip("/") / "memory.events")
        elif "memory" in controllers.split(","):
            counters.append(cgroups / "memory" / path.lstrip("/") / "memory.oom_control")
    for counter in (*counters, root / "proc/vmstat"):
        if match := re.search(r"^oom_kill (\d+)$", read_value(counter), re.MULTILINE):
            return int(match[1])
    return 0
