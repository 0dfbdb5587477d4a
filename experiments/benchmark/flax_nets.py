"""The benchmark's architectures as a user would write them in Flax: NHWC, with nothing done for speed."""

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


def wong(weights):
    rngs = nnx.Rngs(0)
    first, second = (nnx.Conv(*sizes, (4, 4), 2, padding=1, rngs=rngs) for sizes in ((1, 16), (16, 32)))
    hidden, last = nnx.Linear(1568, 100, rngs=rngs), nnx.Linear(100, 10, rngs=rngs)
    _assign([first, second, hidden, last], weights, flattened=(32, 7, 7))
    return nnx.Sequential(first, nnx.relu, second, nnx.relu, lambda x: x.reshape(len(x), -1), hidden, nnx.relu, last)


def resnet(weights):
    net = ResNet20(nnx.Rngs(0))
    _assign([*(layer for unit in net.units for layer in unit.layers), net.linear], weights)
    return net


class ResNet20(nnx.Module):
    def __init__(self, rngs):
        widths = [3] + [16] * 7 + [32] * 6 + [64] * 6
        self.units = nnx.List(
            nnx.Sequential(
                nnx.Conv(inputs, outputs, (3, 3), 1 + (outputs == 2 * inputs), padding=1, use_bias=False, rngs=rngs),
                nnx.BatchNorm(outputs, use_running_average=True, epsilon=1e-5, rngs=rngs),
            )
            for inputs, outputs in zip(widths, widths[1:], strict=False)
        )
        self.linear = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.units[0]((x - CIFAR_MEAN) / CIFAR_STD))
        for index in range(1, 19, 2):
            y = self.units[index + 1](nnx.relu(self.units[index](x)))
            if y.shape != x.shape:
                x = jnp.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(x.shape[-1] // 2,) * 2])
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
