"""torch_xla's SPMD: one process, with each batch sharded over every device."""

import numpy as np
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

xr.use_spmd()
devices = xr.global_runtime_device_count()
mesh = xs.Mesh(np.arange(devices), (devices,), ("data",))
print(f"training on {devices} devices")

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
model.to("xla")
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

for step in range(1, 31):
    inputs = torch.randn(256, 8).to("xla")
    xs.mark_sharding(inputs, mesh, ("data", None))
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    torch_xla.sync()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
