"""No torch_xla with XRT can be installed, so a stand-in follows its recorded behaviour."""

import pytest

STAND_IN = """
import multiprocessing, os

def spawn(fn, args=(), nprocs=None, join=True, daemon=False, start_method="spawn"):
    if "XRT_TPU_CONFIG" not in os.environ:
        raise RuntimeError("Missing XLA configuration")
    devices = int(os.environ.get("TPU_NUM_DEVICES", 8))
    assert nprocs in (None, 1, devices)
    context = multiprocessing.get_context(start_method)
    processes = [context.Process(target=fn, args=(index, *args)) for index in range(devices)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
"""


@pytest.fixture
def tpu_node(project):
    project.write("site-packages/torch_xla/distributed/xla_multiprocessing.py", STAND_IN)
    project.write("site-packages/torch_xla/__init__.py")
    project.write("site-packages/torch_xla-1.13.dist-info/METADATA")
    project.write("site-packages/torch-1.13.0.dist-info/METADATA")
    path = f"{project / 'site-packages'}:{project.env['PYTHONPATH']}"
    return {"PYTHONPATH": path, "COLAB_TPU_ADDR": "127.0.0.1:8470"}


def test_eight_ranks_on_a_tpu_node(project, tpu_node):
    project.write("train.py", "import os\ndef _mp_fn(i): print(os.environ['XRT_TPU_CONFIG'])")
    lines = project.run("--ranks", "all", "train.py", env=tpu_node).stdout.splitlines()
    assert sorted(lines) == [f"[rank {rank}] tpu_worker;0;127.0.0.1:8470" for rank in range(8)]


def test_a_failing_rank_stops_the_rest(project, tpu_node):
    project.write("train.py", "import time\ndef _mp_fn(i): 1 / (i - 3); time.sleep(999)")
    assert "rank 3 on" in project.run("train.py", env=tpu_node, status=1).stderr
