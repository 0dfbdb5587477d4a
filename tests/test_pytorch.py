"""PyTorch modules through `cw.models.from_torch`."""

import jax
import numpy as np
import pytest

import cw_jax as cw
from tests.known import BASELINES, X, assert_close_above, compilations, run, three_classes

torch = pytest.importorskip("torch")
ATTACK = cw.attacks.minimal("l2", passes=100)


@pytest.fixture
def module():
    layer, (weights, bias) = torch.nn.Linear(4, 3), three_classes().args
    layer.load_state_dict({"weight": torch.tensor(np.array(weights.T)), "bias": torch.tensor(np.array(bias))})
    return layer


def test_values_and_gradients_match_pytorch_on_nchw():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(36, 5))
    x = torch.rand(2, 3, 5, 5, requires_grad=True)
    net(x).square().sum().backward()
    gradient = jax.grad(lambda x: (cw.models.from_torch(net)(x) ** 2).sum())(x.detach().numpy())
    np.testing.assert_allclose(gradient, x.grad, atol=1e-6)


def test_one_forward_pass_for_each_gradient(module):
    rows = []
    module.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    result = run(ATTACK, cw.models.from_torch(module), np.repeat(X, 8, 0))
    assert_close_above(result.distance, 0.2)
    assert sum(rows) < 1.1 * result.passes.sum() and module.weight.grad is None


def test_new_weights_are_used_without_compiling(module):
    run(ATTACK, cw.models.from_torch(module), X)
    module.bias.data[1] += 0.5
    with compilations() as seen:
        result = run(ATTACK, cw.models.from_torch(module), X)
    assert seen == []
    assert_close_above(result.distance, 0.1)


@pytest.mark.parametrize(("name", "minimum"), [("deepfool", 0.2), ("fgs", 1 / 9)])
def test_attacks_that_take_several_gradients_or_none(module, name, minimum):
    assert_close_above(
        run(BASELINES[name], cw.models.from_torch(module), X, targets=None if name != "fgs" else 1).distance,
        minimum,
        0.03,
    )


def test_training_mode_is_refused(module):
    net = torch.nn.Sequential(torch.nn.Dropout(), module)
    with pytest.raises(ValueError, match=r"Dropout.*eval\(\)"):
        run(ATTACK, cw.models.from_torch(net), X)
    assert net.training


def test_a_checkpoint_notices_new_weights(module, tmp_path):
    first, again = (run(ATTACK, cw.models.from_torch(module), X, checkpoint=tmp_path) for _ in range(2))
    assert np.array_equal(first.x, again.x)
    module.bias.data[1] -= 0.1
    with pytest.raises(ValueError, match="differs in its model"):
        run(ATTACK, cw.models.from_torch(module), X, checkpoint=tmp_path)
