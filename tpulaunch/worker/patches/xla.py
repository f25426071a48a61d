"""How torch_xla starts and numbers its processes."""

from __future__ import annotations

import os
from typing import Any

from tpulaunch.worker import rank
from tpulaunch.worker.drivers import xmp
from tpulaunch.worker.patches.wrapping import Stock, around


def supervise_spawn(pjrt: Any) -> None:
    xmp.supervise(pjrt)


def show_ordinal_zero(pjrt: Any) -> None:
    @around(pjrt, "initialize_multiprocess")
    def initialize(stock: Stock, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        if pjrt.runtime.global_ordinal() == 0:
            rank.show_by_default()


def keep_worker_id(tpu: Any) -> None:
    @around(tpu, "build_tpu_env_from_vars")
    def read_variables(stock: Stock) -> dict[str, str]:
        return {**stock(), "WORKER_ID": os.environ["TPU_WORKER_ID"]}


def never_replicate(xm: Any) -> None:
    """A v2 or v3 chip has a second core, which every collective would wait for."""

    @around(xm, "set_replication")
    def set_replication(stock: Stock, device: Any, devices: Any) -> None:
        stock(device, [])


def rehearse_collectives(xm: Any) -> None:
    from tpulaunch.worker.rehearsal import collectives

    collectives.install(xm)
