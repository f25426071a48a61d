"""Read the flags that libtpu derived from its environment out of its logs."""

import re


def logged_flags(folder):
    """One dict for each process, in order of port, without the prefixes that vary by version."""
    processes = {}
    for path in folder.glob("*.INFO.*"):
        pairs = re.findall(r"argv\[\d+\]: '--(\w+)=(.*)'", path.read_text(errors="replace"))
        flags = {re.sub("^(deepsea|2a886c8)_", "", name): value for name, value in pairs}
        if flags:
            processes[path.name.rpartition(".")[2]] = flags
    return sorted(processes.values(), key=lambda flags: flags.get("slice_builder_worker_port", ""))
