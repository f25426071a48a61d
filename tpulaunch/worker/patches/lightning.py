"""Remedies for Lightning's settings."""

from __future__ import annotations

from typing import Any

from tpulaunch.worker.context import notify
from tpulaunch.worker.patches.wrapping import Stock, around


def use_every_device(xla: Any) -> None:
    @around(xla, "_parse_tpu_devices")
    def parse(stock: Stock, devices: Any) -> Any:
        present = xla.XLAAccelerator.auto_device_count()
        if present and str(devices).isdecimal() and int(devices) not in (0, 1, present):
            notify(
                f"note: Lightning's devices={devices} is taken for all {present}: torch_xla runs "
                "on one device or on all of them. The global batch changes with them."
            )
            devices = present
        return stock(devices)


def remedy_precision(connector: Any) -> None:
    @around(connector, "_convert_precision_to_unified_args")
    def convert(stock: Stock, precision: Any) -> Any:
        if (precision := stock(precision)) not in ("16-mixed", "bf16-mixed"):
            return precision
        notify(
            f"note: Lightning's precision is 32-true, because it refuses {precision} on XLA. "
            "A TPU multiplies matrices in bf16 all the same."
        )
        return "32-true"
