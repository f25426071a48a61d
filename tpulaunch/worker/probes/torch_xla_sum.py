"""Start torch_xla's runtime, and add up a one from every device."""

import torch
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

if __name__ == "__main__":
    total = int(xm.all_reduce("sum", torch.ones(1, device="xla")).item())
    print(f"devices={xr.global_device_count()} sum={total}")
