"""The benchmark's architectures as a user would write them in Flax: NHWC, with nothing done for speed."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx

from cw_jax import zoo

CIFAR_MEAN, CIFAR_STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def paper(weights, shift):
    net = zoo.PaperNet(rngs=nnx.Rngs(0))
    _assign(_paper_layers(net), weights, flattened=(64, 4, 4))
    # The zoo's net subtracts 0.5; a net trained on other offsets differs only in its first bias.
    net.conv1.bias[...] += (0.5 - shift) * net.conv1.kernel[...].sum((0, 1, 2))
    return net


def paper_weights(net):
    """The zoo net's weights in PyTorch's layout."""
    weights = []
    for layer in _paper_layers(net):
        kernel = np.asarray(layer.kernel[...])
        if layer is net.dense1:
            kernel = kernel.reshape(4, 4, 64, -1).transpose(2, 0, 1, 3).reshape(kernel.shape)
        weights += [kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T, np.asarray(layer.bias[...])]
    return weights


def wong(weights, mean=0.0, std=1.0):
    rngs, channels, flat = nnx.Rngs(0), weights[0].shape[1], weights[4].shape[1]
    first, second = (nnx.Conv(*sizes, (4, 4), 2, padding=1, rngs=rngs) for sizes in ((channels, 16), (16, 32)))
    hidden, last = nnx.Linear(flat, 100, rngs=rngs), nnx.Linear(100, 10, rngs=rngs)
    _assign([first, second, hidden, last], weights, flattened=(32, side := math.isqrt(flat // 32), side))
    convolutions = lambda x: (x - mean) / std, first, nnx.relu, second, nnx.relu
    return nnx.Sequential(*convolutions, lambda x: x.reshape(len(x), -1), hidden, nnx.relu, last)


def resnet(weights, mean=CIFAR_MEAN, std=CIFAR_STD, folded=False):
    net = ResNet20(nnx.Rngs(0), mean, std, folded)
    _assign([*(layer for unit in net.units for layer in unit.layers), net.linear], weights)
    return net


class ResNet20(nnx.Module):
    """The `folded` net has its batch norm in its convolutions, and its shortcuts put all new channels last."""

    def __init__(self, rngs, mean=CIFAR_MEAN, std=CIFAR_STD, folded=False):
        def unit(inputs, outputs):
            conv = nnx.Conv(inputs, outputs, (3, 3), 1 + (outputs == 2 * inputs), padding=1, use_bias=folded, rngs=rngs)
            norm = nnx.BatchNorm(outputs, use_running_average=True, epsilon=1e-5, rngs=rngs)
            return nnx.Sequential(conv) if folded else nnx.Sequential(conv, norm)

        widths = [3] + [16] * 7 + [32] * 6 + [64] * 6
        self.units, self.linear = nnx.List(map(unit, widths, widths[1:])), nnx.Linear(64, 10, rngs=rngs)
        self.mean, self.std, self.folded = np.float32(mean), np.float32(std), folded

    def __call__(self, x):
        x = nnx.relu(self.units[0]((x - self.mean) / self.std))
        for index in range(1, 19, 2):
            y = self.units[index + 1](nnx.relu(self.units[index](x)))
            if y.shape != x.shape:
                before = 0 if self.folded else x.shape[-1] // 2
                x = jnp.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(before, x.shape[-1] - before)])
            x = nnx.relu(x + y)
        return self.linear(x.mean((1, 2)))


def _paper_layers(net):
    return [net.conv1, net.conv2, net.conv3, net.conv4, net.dense1, net.dense2, net.dense3]


def _assign(layers, weights, flattened=None):
    """Load PyTorch-layout weights. `flattened` is the CHW shape that the first dense layer reads."""
    remaining = iter(weights)
    for layer in layers:
        if isinstance(layer, nnx.BatchNorm):
            for variable in (layer.scale, layer.bias, layer.mean, layer.var):
                variable[...] = jnp.asarray(next(remaining))
            continue
        kernel = next(remaining)
        if kernel.ndim == 2 and flattened:
            kernel, flattened = kernel.reshape(-1, *flattened).transpose(0, 2, 3, 1).reshape(kernel.shape), None
        layer.kernel[...] = jnp.asarray(kernel.transpose(2, 3, 1, 0) if kernel.ndim == 4 else kernel.T)
        if layer.use_bias:
            layer.bias[...] = jnp.asarray(next(remaining))
