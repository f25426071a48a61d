import os
import re
import subprocess

import pytest

from rig import needs
from rig.project import TPULAUNCH, wait_until

FOUR_RANKS = ("--simulate", "v5e-4", "--engine", "accelerate")
RANK = "import os, sys\nrank = int(os.environ['RANK'])\n"


def test_streams_stay_apart_and_bytes_stay_bytes(project):
    source = r"""
    import ctypes, os, sys
    os.write(1, b"\xff\x00 raw\n")
    ctypes.CDLL(None).puts(b"native")
    print("warning", file=sys.stderr)
    print("unfinished", end="")
    """
    project.write("train.py", source)
    result = project.run("train.py")
    assert result.stdout == "\udcff\x00 raw\nnative\nunfinished"
    assert "\nwarning\n" in result.stderr
    assert all(text in project.log("rank-0") for text in (b"\xff\x00 raw\n", b"native", b"warning"))


def test_output_is_live(project):
    project.write("train.py", "print('first')\ninput()")
    process = project.start("run", "train.py", stdin=subprocess.PIPE)
    assert process.stdout.readline() == "first\n"
    project.finish(process, input="\n")


@needs.package("accelerate")
def test_which_ranks_are_shown(project):
    project.write(
        "train.py", RANK + "for n in range(3000): print(rank, end=' ', flush=True); print(n)"
    )
    assert project.run(*FOUR_RANKS, "train.py").stdout.count("\n0 ") >= 2999
    assert project.log("rank-3").count(b"\n3 ") >= 2999
    shown = project.run(*FOUR_RANKS, "--ranks", "1-2", "train.py").stdout
    expected = [f"[rank {rank}] {rank} {n}" for rank in (1, 2) for n in range(3000)]
    assert sorted(shown.splitlines(), key=lambda line: line[:8]) == expected
    assert project.cli("logs", "--ranks", "3").stdout.endswith("3 2999\n")


def test_a_huge_line_arrives_whole(project):
    project.write("train.py", "print('x' * 100_000_000)")
    assert len(project.run("train.py").stdout) == len(project.log("rank-0")) == 100_000_001


@pytest.mark.parametrize(
    "sink", ["| head -1", pytest.param("> /dev/full", marks=needs.linux), ">&-"]
)
def test_training_outlives_its_reader(project, sink):
    project.write("train.py", "for n in range(100_000): print(n)")
    project.finish(project.spawn(["sh", "-c", f'"$@" {sink}', "sh", *TPULAUNCH, "run", "train.py"]))
    assert project.last_run()["state"] == "succeeded"
    assert project.log("rank-0").endswith(b"\n99999\n")


def test_a_stalled_reader_cannot_keep_the_job_from_stopping(project):
    project.write("train.py", "open('started', 'w')\nwhile True: print('x' * 999)")
    process = project.start("run", "train.py", stderr=subprocess.STDOUT)
    wait_until((project / "started").exists)
    process.terminate()
    wait_until(lambda: process.poll() is not None)
    assert process.returncode == 143


@needs.namespaces
@pytest.mark.parametrize(
    ("fill", "warning"), [("true", "logs are being lost"), ("yes > full", "Cannot keep")]
)
def test_a_full_disk_costs_only_the_logs(project, fill, warning):
    project.write("train.py", "for n in range(100_000): print(n)")
    project.home.mkdir()
    shell = f'mount -t tmpfs -o size=64k none "$0"; (cd "$0"; {fill}); exec "$@"'
    result = project.run("train.py", on=["unshare", "--mount", "sh", "-c", shell, project.home])
    assert result.stdout.endswith("\n99999\n") and result.stderr.count(warning) == 1


def test_on_a_terminal_the_script_has_one_and_tqdm_draws(project):
    source = "import tqdm\nfor _ in tqdm.trange(3, disable=None, mininterval=0): pass"
    project.write("train.py", source)
    screen, terminal = os.openpty()
    project.finish(project.start("run", "train.py", stdout=terminal, stderr=terminal))
    os.set_blocking(screen, False)
    drawn = os.read(screen, 1 << 16).decode()
    assert re.search(r"\r +33%.*\r +67%.*\r100%", drawn)
