"""Start time on test hosts with real sshd, and the time to plan a large slice."""

import time
from statistics import median

from one_host import seconds

from rig.cluster import Cluster
from rig.hosts import Machine, gke
from rig.project import TPULAUNCH


def fan_out(project):
    project.write("empty.py")
    cluster = Cluster(project.folder.parent)
    try:
        for size in (1, 4, 16, 64):
            patient = {"TPULAUNCH_HOST_TIMEOUT": None}
            cluster.add(size - len(cluster.hosts), environ=lambda _, patient=patient: patient)
            addresses = [host.address for host in cluster.hosts]
            loop = 'c=$1; shift; for h; do ssh -F "$c" "$h" python3 -c pass & done; wait'
            commands = (
                ["sh", "-c", loop, "sh", cluster.config, *addresses],
                [*TPULAUNCH, "run", *cluster.flags(), "empty.py"],
            )
            first = seconds(project, commands[1])
            rounds = [[seconds(project, command) for command in commands] for _ in range(5)]
            peer, ours = map(median, zip(*rounds, strict=True))
            yield (
                f"{size} hosts: {ours:.2f} s, {ours / peer:.1f}x the ssh loop ({peer:.2f} s); "
                f"the first launch took {first:.2f} s"
            )
    finally:
        cluster.close()


def planning(project):
    def plan(kind, hosts, bounds):
        machine = Machine(project.folder, "v5p-8", gke(kind, hosts, bounds))
        began = time.perf_counter()
        machine.plan("xmp")
        return time.perf_counter() - began

    rounds = [[plan("v5p-16", 2, "1,1,2"), plan("v5p-8192", 1024, "8,8,16")] for _ in range(9)]
    small, large = map(median, zip(*rounds, strict=True))
    yield f"1,024 hosts in {large * 1000:.1f} ms: {large / small:.1f}x the time for 2"


BENCHMARKS = {each.__name__: each for each in (fan_out, planning)}
