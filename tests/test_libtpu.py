"""libtpu, or else its stand-in, judges the environment that each process gets."""

import sys

import pytest

from rig import needs
from rig.libtpu import LINGER, logged_flags
from rig.project import fake_host

pytestmark = [needs.namespaces, needs.libtpu]

FLAG = "xla_tpu_scoped_vmem_limit_kib"
SETS_FLAG = f'import os\nos.environ["LIBTPU_INIT_ARGS"] = "--{FLAG}=12345"\n'
SPAWNS = """
import torch_xla.distributed.xla_multiprocessing as xmp
def _mp_fn(index): pass
if __name__ == "__main__":
    xmp.spawn(_mp_fn, start_method="{method}")
"""
PLAIN = SETS_FLAG + "import torch_xla.runtime as xr\nprint(xr.global_ordinal())"


def flags_under_tpulaunch(project, kind, *args, platform="kaggle", env=()):
    project.write("hooks/sitecustomize.py", LINGER)
    host = fake_host(kind, platform, compute=False, logs=project / "logs")
    path = {"PYTHONPATH": f"{project / 'hooks'}:{project.env['PYTHONPATH']}"}
    result = project.run("--ranks", "all", *args, on=[*host, "env", *env], env=path, status=None)
    assert "worker addresses" not in result.stderr
    return logged_flags(project / "logs")


def check_whole_host(processes, count, bounds):
    ports = [str(8476 + chip) for chip in range(count)]
    assert [each["slice_builder_worker_port"] for each in processes] == ports
    for chip, flags in enumerate(processes):
        assert flags["slice_builder_worker_addresses"] == ",".join(f"localhost:{p}" for p in ports)
        assert flags["hal_included_devs"] == str(chip)
        assert (flags["host_bounds"], flags["chips_per_host_bounds"]) == (bounds, "1,1,1")


@pytest.mark.parametrize(
    ("kind", "method", "count", "bounds"),
    [("v3-8", "spawn", 4, "2,2,1"), ("v5litepod-8", "fork", 8, "2,4,1")],
)
def test_kaggle_fails_with_stock_spawn_and_passes_with_tpulaunch(
    project, kind, method, count, bounds
):
    project.write("train.py", SETS_FLAG + SPAWNS.format(method=method))
    stock = project.spawn([*fake_host(kind, compute=False), sys.executable, "train.py"])
    assert f"Expected {count} worker addresses, got 1" in project.finish(stock, status=1).stderr

    processes = flags_under_tpulaunch(project, kind, "train.py")
    check_whole_host(processes, count, bounds)
    assert {flags[FLAG] for flags in processes} == {"12345"}


@pytest.mark.parametrize("engine", ["xmp", "accelerate"])
def test_a_wrapped_scripts_flag_reaches_libtpu_in_time(project, engine):
    project.write("train.py", PLAIN)
    processes = flags_under_tpulaunch(project, "v5litepod-8", "--engine", engine, "train.py")
    check_whole_host(processes, 8, "2,4,1")
    assert {flags[FLAG] for flags in processes} == {"12345"}


@pytest.mark.parametrize(
    ("kind", "platform", "env", "count", "bounds"),
    [
        ("v6e-4", "bare", [], 4, "2,2,1"),
        ("v5litepod-1", "env", ["TPU_CHIPS_PER_HOST_BOUNDS=2,2,1"], 1, "1,1,1"),
        (
            "v5p-8",
            "kaggle",
            ["TPU_WORKER_HOSTNAMES=WARN: no", "TPU_PROCESS_BOUNDS=1,1,1"],
            4,
            "2,2,1",
        ),
    ],
)
def test_damaged_environments(project, kind, platform, env, count, bounds):
    project.write("train.py", PLAIN)
    processes = flags_under_tpulaunch(project, kind, "train.py", platform=platform, env=env)
    check_whole_host(processes, count, bounds)


def test_an_inherited_pair_of_chips(project):
    project.write("train.py", PLAIN)
    processes = flags_under_tpulaunch(project, "v6e-8", "train.py", env=["TPU_VISIBLE_CHIPS=2,3"])
    assert [flags["hal_included_devs"] for flags in processes] == ["2", "3"]
    assert {flags["host_bounds"] for flags in processes} == {"1,2,1"}
