"""The benchmark's architectures in PyTorch (NCHW), for the peers."""

import torch
from torch import nn

from experiments.benchmark.flax_nets import CIFAR_MEAN, CIFAR_STD


def paper(weights, shift):
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3), nn.ReLU(), nn.Conv2d(outputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2)

    dense = nn.Linear(1024, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    return _loaded(weights, Normalize([shift], [1.0]), *block(1, 32), *block(32, 64), nn.Flatten(), *dense)


def wong(weights):
    convolutions = nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
    return _loaded(weights, *convolutions, nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10))


def resnet(weights):
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(Block, widths, widths[1:])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return _loaded(weights, Normalize(CIFAR_MEAN, CIFAR_STD), *_unit(3, 16), nn.ReLU(), *blocks, *head)


class Normalize(nn.Module):
    def __init__(self, mean, std):
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(std)[:, None, None], persistent=False)

    def forward(self, x):
        return (x - self.mean) / self.std


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.extra = (outputs - inputs) // 2
        self.body = nn.Sequential(*_unit(inputs, outputs), nn.ReLU(), *_unit(outputs, outputs))

    def forward(self, x):
        shortcut = nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.extra, self.extra)) if self.extra else x
        return torch.relu(self.body(x) + shortcut)


def _unit(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, 1 + (outputs == 2 * inputs), 1, bias=False), nn.BatchNorm2d(outputs)


def _loaded(weights, *layers):
    net = nn.Sequential(*layers).eval().requires_grad_(False)
    slots = [value for key, value in net.state_dict().items() if not key.endswith("num_batches_tracked")]
    for slot, weight in zip(slots, weights, strict=True):
        slot.copy_(torch.tensor(weight))
    return net
