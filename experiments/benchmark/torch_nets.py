"""The benchmark's architectures in PyTorch (NCHW), for the peers."""

import itertools
import math

import torch
from torch import nn

from experiments.benchmark.flax_nets import CIFAR_MEAN, CIFAR_STD


def paper(weights, shift):
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3), nn.ReLU(), nn.Conv2d(outputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2)

    dense = nn.Linear(1024, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    return _loaded(weights, Normalize([shift], [1.0]), *block(1, 32), *block(32, 64), nn.Flatten(), *dense)


def wong_layers(channels, side):
    convolutions = nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(2 * side**2, 100), nn.ReLU(), nn.Linear(100, 10))


def wong(weights, mean=(0.0,), std=(1.0,)):
    layers = wong_layers(channels=weights[0].shape[1], side=math.isqrt(weights[4].shape[1] // 2))
    return _loaded(weights, Normalize(mean, std), *layers)


def resnet(weights, mean=CIFAR_MEAN, std=CIFAR_STD, folded=False):
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = (Block(inputs, outputs, folded) for inputs, outputs in itertools.pairwise(widths))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return _loaded(weights, Normalize(mean, std), *_unit(3, 16, folded), nn.ReLU(), *blocks, *head)


class Normalize(nn.Module):
    def __init__(self, mean, std):
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(std)[:, None, None], persistent=False)

    def forward(self, x):
        return (x - self.mean) / self.std


class Block(nn.Module):
    def __init__(self, inputs, outputs, folded):
        super().__init__()
        before = 0 if folded else (outputs - inputs) // 2
        self.padding = (0, 0, 0, 0, before, outputs - inputs - before)
        self.body = nn.Sequential(*_unit(inputs, outputs, folded), nn.ReLU(), *_unit(outputs, outputs, folded))

    def forward(self, x):
        shortcut = nn.functional.pad(x[:, :, ::2, ::2], self.padding) if any(self.padding) else x
        return torch.relu(self.body(x) + shortcut)


def _unit(inputs, outputs, folded):
    convolution = nn.Conv2d(inputs, outputs, 3, 1 + (outputs == 2 * inputs), 1, bias=folded)
    return (convolution,) if folded else (convolution, nn.BatchNorm2d(outputs))


def _loaded(weights, *layers):
    net = nn.Sequential(*layers).eval().requires_grad_(False)
    slots = [value for key, value in net.state_dict().items() if not key.endswith("num_batches_tracked")]
    for slot, weight in zip(slots, weights, strict=True):
        slot.copy_(torch.tensor(weight))
    return net
