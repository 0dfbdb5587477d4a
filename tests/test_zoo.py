"""The bundled nets, and training."""

import numpy as np
import pytest
from flax import nnx

import cw_jax as cw
from cw_jax.zoo.training import logits


@pytest.mark.parametrize(("name", "least_spread"), [("mnist", 5), ("mnist-distilled", 500)])
def test_bundled_nets_read_the_bundled_digits(name, least_spread):
    x, labels = cw.zoo.digits()
    outputs = logits(cw.zoo.load(name), x)
    assert labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert np.mean(outputs.argmax(1) == labels) >= 0.99 and np.ptp(outputs, 1).mean() > least_spread


def test_training_learns_digits_it_has_not_seen():
    x, labels = cw.zoo.digits()
    net = cw.zoo.train(
        cw.zoo.PaperNet(filters=8, hidden=64, rngs=nnx.Rngs(0)), x[:768], labels[:768], epochs=20, progress=False
    )
    assert np.mean(logits(net, x[768:896]).argmax(1) == labels[768:896]) > 0.6
