"""Models that hide their gradient, as written, against the same models with a gradient made by hand."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy.fft import dct

import cw_jax as cw
from experiments.benchmark.measure import OPTIONS

INPUTS = {"mnist_smallcnn_regular": 8}
PASSES = 200
COSINES = dct(np.eye(4, dtype=np.float32), norm="ortho", axis=0)
THRESHOLDS = (np.arange(8, dtype=np.float32) + 0.5) / 8
ODD = np.arange(28 * 28).reshape(28, 28, 1) % 2 == 1
SIDE_PATH = np.random.default_rng(0).normal(0, 0.01, (28 * 28, 10)).astype(np.float32)


def three_bits(x):
    return jnp.round(x * 7) / 7


def jpeg_like(x):
    blocks = jnp.einsum("ai,bj,nyixj->nyaxb", COSINES, COSINES, x.reshape(-1, 7, 4, 7, 4))
    return jnp.einsum("ai,bj,nyaxb->nyixj", COSINES, COSINES, jnp.round(blocks * 8) / 8).reshape(x.shape)


def winners_take_all(z):
    """Keeps the largest fifth of a dense layer's units."""
    return jnp.where(z >= jax.lax.top_k(z, z.shape[1] // 5)[0][:, -1:], z, 0) if z.ndim == 2 else z


def median_filter(x):
    padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
    return jnp.median(jnp.stack([padded[:, i : i + 28, j : j + 28] for i in range(3) for j in range(3)], -1), -1)


def in_front(step):
    return lambda net, hand: lambda x: net(hand(step)(x))


def after_each_relu(step):
    def build(net, hand):
        def model(x):
            with mock.patch.object(nnx, "relu", lambda z: hand(step)(jax.nn.relu(z))):
                return net(x)

        return model

    return build


# Each builds a model from the net and from `hand`, which is `bpda` or leaves a step as it is.
MODELS = {
    "3-bit input": in_front(three_bits),
    "a cast to uint8": in_front(lambda x: (x * 255).astype(jnp.uint8) / np.float32(255)),
    "thermometer code": in_front(lambda x: (x[..., None] > THRESHOLDS).mean(-1)),
    "JPEG-like rounding": in_front(jpeg_like),
    "rounded activations": after_each_relu(lambda z: jnp.round(z * 4) / 4),
    "stop_gradient": in_front(jax.lax.stop_gradient),
    "steep sigmoid": in_front(lambda x: jax.nn.sigmoid(400 * (x - 0.5))),
    "half the features rounded": in_front(lambda x: jnp.where(ODD, three_bits(x), x)),
    "rounded, with a weak side path": lambda net, hand: (
        lambda x: net(hand(three_bits)(x)) + x.reshape(len(x), -1) @ SIDE_PATH
    ),
    "k-winners-take-all": after_each_relu(winners_take_all),
    "an ensemble with a quantised member": lambda net, hand: (
        lambda x: net(jnp.concatenate([hand(three_bits)(x), jnp.roll(x, 1, 2)])).reshape(2, len(x), -1).mean(0)
    ),
    "a median filter": in_front(median_filter),
    "ripples": in_front(lambda x: x + 0.01 * jnp.sin(900 * x)),
}


def by_hand(share):
    """`bpda` with the identity's gradient at a `share` of 1, and the true one at 0. Both use one compiled program."""
    return lambda step: cw.models.bpda(step, lambda x: share * x + (1 - share) * step(x))


def masked(bench):
    attack = cw.attacks.minimal("l2", passes=PASSES)
    for subject in bench.subjects(**INPUTS):
        for name, build in MODELS.items():
            hands = {"as written": lambda step: step, "bpda": by_hand(1.0), "true": by_hand(0.0)}
            results = {
                title: cw.run(attack, build(subject.flax, hand), subject.x, subject.labels, **OPTIONS)
                for title, hand in hands.items()
            }
            # A failure as written counts. One with a hand-made gradient must not flatter the ratio.
            counted = results["bpda"].success | ~results["as written"].success
            means = {title: result.distance[counted].mean() for title, result in results.items()}
            ratio = means["as written"] / min(means["bpda"], means["true"])
            substitutions = results["as written"].record.substitutions
            yield {"net": subject.name, "model": name, **means, "ratio": ratio, "substitutions": substitutions}


SUITES = {"masked": masked}
