"""Train the certified net that `minimal` is tuned on, by interval bound propagation (Gowal et al., 2018)."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from experiments.benchmark import torch_nets

NAME, RADIUS, STEPS, BATCH = "mnist_ibp", 0.15, 2500, 64


def worst_logits(net, x, labels, radius):
    """Upper bounds on each logit's lead over the label's, within `radius` of x."""
    low, high = (x - radius).clamp(0, 1), (x + radius).clamp(0, 1)
    for layer in net[:-1]:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            absolute = {"weight": layer.weight.abs(), "bias": torch.zeros_like(layer.bias)}
            centre, spread = layer((high + low) / 2), torch.func.functional_call(layer, absolute, (high - low) / 2)
            low, high = centre - spread, centre + spread
        else:
            low, high = layer(low), layer(high)
    leads = net[-1].weight - net[-1].weight[labels, None]
    return net[-1]((high + low) / 2) + torch.einsum("bch,bh->bc", leads.abs(), (high - low) / 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help=f"the folder in which to write {NAME}/weights.npz")
    parser.add_argument("data", type=Path, help="a folder holding mnist.npz")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with np.load(arguments.data / "mnist.npz") as file:
        x, labels = torch.tensor(file["x_train"]).permute(0, 3, 1, 2) / 255, torch.tensor(file["y_train"]).long()
    net = torch_nets.wong_layers(channels=1, side=28)
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        rows, ramp = torch.randint(len(x), (BATCH,)), np.clip(2 * step / STEPS - 0.1, 0, 1)
        both = net(x[rows]), worst_logits(net, x[rows], labels[rows], ramp * RADIUS)
        optimizer.zero_grad()
        sum(functional.cross_entropy(logits, labels[rows]) for logits in both).backward()
        optimizer.step()
        schedule.step()
    x, labels = x[:1000], labels[:1000]
    certified = worst_logits(net, x, labels, RADIUS).argmax(1) == labels
    print(f"{certified.float().mean():.1%} of training digits are certified")
    (folder := arguments.models / NAME).mkdir(parents=True, exist_ok=True)
    np.savez(folder / "weights.npz", **{name: value.numpy() for name, value in net.state_dict().items()})


if __name__ == "__main__":
    main()
