import functools
import os
import platform
import sys

import pytest

from rig import isolation
from rig.cluster import Cluster
from rig.hosts import Machine
from rig.project import Project

STRICT = os.environ.get("CI") and (sys.platform, platform.machine()) == ("linux", "x86_64")
# Tiny jobs spend most of their time optimising and exiting. The benchmarks must pay for both.
SHORTCUTS = {
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true",
    "CPU_CHIPS_QUICK": "1",
}


def pytest_report_header():
    private = isolation.PRIVATE_NETWORK
    return f"network: {'loopback only' if private else 'shared; metadata variables point here'}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and STRICT:
        report.outcome = "failed"
        report.longrepr = f"CI on x86-64 Linux may skip nothing. {report.longrepr[2]}"
    return report


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.env |= SHORTCUTS
    yield project
    project.close()


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture
def machine(tmp_path):
    return functools.partial(Machine, tmp_path)
