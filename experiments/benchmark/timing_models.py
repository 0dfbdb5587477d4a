"""Four kinds of model to time. All but the MNIST net have random weights, which cost the same to run."""

import numpy as np
from flax import nnx

from cw_jax import zoo
from experiments.benchmark.flax_nets import ResNet20


def mlp():
    rngs = nnx.Rngs(0)
    first, second, last = (nnx.Linear(*sizes, rngs=rngs) for sizes in ((784, 256), (256, 256), (256, 10)))
    return nnx.Sequential(lambda x: x.reshape(len(x), -1), first, nnx.relu, second, nnx.relu, last)


def mnist():
    return zoo.load("mnist")


def resnet():
    return ResNet20(nnx.Rngs(0))


def transformer(width=64, depth=4):
    """A vision transformer on 16 patches of 7 × 7."""
    rngs = nnx.Rngs(0)
    embed, positions = nnx.Conv(1, width, (7, 7), 7, rngs=rngs), rngs.normal((16, width))

    def block():
        attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        feed = nnx.Linear(width, 4 * width, rngs=rngs), nnx.gelu, nnx.Linear(4 * width, width, rngs=rngs)
        mix, transform = (nnx.Sequential(nnx.LayerNorm(width, rngs=rngs), *layers) for layers in ([attention], feed))
        return lambda x: (y := x + mix(x)) + transform(y)

    return nnx.Sequential(
        lambda x: embed(x).reshape(len(x), -1, width) + positions,
        *(block() for _ in range(depth)),
        lambda x: x.mean(1),
        nnx.Linear(width, 10, rngs=rngs),
    )


def inputs(name):
    x = zoo.digits(100)[0]
    return np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)]).repeat(3, -1) if name == "resnet" else x


BUILDERS = {builder.__name__: builder for builder in (mlp, mnist, resnet, transformer)}
