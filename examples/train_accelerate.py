"""An Accelerate training loop. The global batch is the same for any number of devices."""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, TensorDataset


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--save", help="write each rank's weights to SAVE-RANK.pt")
    args = parser.parse_args()

    accelerator = Accelerator()
    set_seed(0)
    inputs = torch.randn(30 * args.batch_size, 8, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    loader = DataLoader(dataset, args.batch_size // accelerator.num_processes)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    for step, (batch, targets) in enumerate(loader, 1):
        loss = torch.nn.functional.mse_loss(model(batch), targets)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    if args.save:
        weights = [parameter.detach().cpu() for parameter in model.parameters()]
        torch.save(weights, f"{args.save}-{accelerator.process_index}.pt")


if __name__ == "__main__":
    main()
