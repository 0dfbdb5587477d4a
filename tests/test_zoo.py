"""The bundled nets, and training."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import cw_jax as cw
from cw_jax.zoo import logits


@pytest.mark.parametrize(("name", "least_spread"), [("mnist", 5), ("mnist-distilled", 500)])
def test_bundled_nets_read_the_bundled_digits(name, least_spread):
    x, labels = cw.zoo.digits()
    outputs = logits(cw.zoo.load(name), x)
    assert labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert np.mean(outputs.argmax(1) == labels) >= 0.99 and np.ptp(outputs, 1).mean() > least_spread


@pytest.mark.slow
def test_training_learns_digits_it_has_not_seen():
    x, labels = cw.zoo.digits()
    net = cw.zoo.train(
        cw.zoo.PaperNet(filters=8, hidden=64, rngs=nnx.Rngs(0)), x[:768], labels[:768], epochs=20, progress=False
    )
    assert np.mean(logits(net, x[768:896]).argmax(1) == labels[768:896]) > 0.6


@pytest.mark.slow
@pytest.mark.optimised
def test_distillation_inflates_the_logits_and_the_net_can_be_saved(tmp_path):
    x, labels = cw.zoo.digits(256)
    net, settings = cw.zoo.PaperNet(filters=4, hidden=32, rngs=nnx.Rngs(0)), {"epochs": 30, "progress": False}
    settings["optimizer"], pixels = optax.adam(1e-2), np.uint8(np.round(255 * x))
    plain, distilled = (
        cw.zoo.train(net, pixels, labels, **settings),
        cw.zoo.distill(net, pixels, labels, 20, **settings),
    )
    assert cw.zoo.accuracy(distilled, x, labels) > 0.5
    assert np.ptp(logits(distilled, x), 1).mean() > 3 * np.ptp(logits(plain, x), 1).mean()
    cw.zoo.save(tmp_path / "net.npz", distilled)
    assert np.array_equal(logits(cw.zoo.load(tmp_path / "net.npz"), x), logits(distilled, x))


def test_the_cifar_net_has_the_papers_size_and_a_damaged_file_is_named(tmp_path):
    cw.zoo.save(path := tmp_path / "net.npz", cw.zoo.PaperNet.cifar10(rngs=nnx.Rngs(0)))
    net = cw.zoo.load(path)
    assert sum(weight.size for weight in jax.tree.leaves(net)) == 1_147_978
    assert net(np.zeros((1, 32, 32, 3))).shape == (1, 10)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="not a whole"):
        cw.zoo.load(path)


@pytest.mark.parametrize(
    ("scale", "shift", "count", "message"), [(255, 0, 200, "uint8 or lie in"), (1, 1, 200, "0 to 9"), (1, 0, 5, "128")]
)
def test_bad_training_data_is_refused(scale, shift, count, message, mnist):
    x, labels = cw.zoo.digits(count)
    with pytest.raises(ValueError, match=message):
        cw.zoo.train(mnist, scale * x, labels + shift)
