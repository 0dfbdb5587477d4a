"""XLA's GPU compiler on every attack. These need the extra `h100`, and JAX_PLATFORMS=cpu."""

import jax
import numpy as np
import pytest
from flax import nnx

import cw_jax as cw
from experiments.benchmark import compiler_suites, h100, timing_models
from tests.known import ALL

pytest.importorskip("jax_cuda13_plugin")
pytestmark = pytest.mark.slow
ATTACKS = [*ALL.values(), *(cw.attacks.within(norm, 2.0) for norm in ("l2", "linf", "l1", "l0"))]
NORMS = {attack.norm for attack in ATTACKS}
X = cw.zoo.digits(16)[0]


@pytest.fixture
def net():
    """One layer of each kind, since every kernel takes time to compile."""

    def pooled(x):
        return nnx.max_pool(x, (2, 2), (2, 2)).reshape(len(x), -1)

    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Conv(1, 4, (3, 3), rngs=rngs), nnx.relu, pooled, nnx.Linear(4 * 14 * 14, 10, rngs=rngs))


def test_the_search_without_gradients_compiles(net):
    with h100.shaping_programs():
        program = h100.compiled(lambda x: ALL["minimal-l2"](lambda x: net(jax.numpy.round(4 * x) / 4), x).x, X)
    assert "cudnn" in program.as_text()


@pytest.mark.parametrize("norms", [("l2", "l1"), sorted(NORMS - {"l2", "l1"})], ids="-".join)
def test_every_attack_compiles(norms, net):
    """In one program, attacks share many of their kernels."""
    attacks = [attack for attack in ATTACKS if attack.norm in norms]
    with h100.shaping_programs():
        program = h100.compiled(lambda model, x: [attack(model, x, levels=256).x for attack in attacks], net, X)
    assert "cudnn" in program.as_text()


def test_a_step_has_few_launches_and_seldom_waits(mnist):
    step = compiler_suites.in_one_step(ALL["minimal-l2"], mnist, X)
    assert 0 < step["launches"] - compiler_suites.model_launches(mnist, X) <= 55
    assert step["waits"] == 1 / 8


def test_a_lane_takes_between_half_and_all_of_its_estimate():
    x = np.tile(timing_models.inputs("resnet"), (2, 1, 1, 1))
    planned, estimated = compiler_suites.lane_memory(ALL["minimal-l2"], timing_models.BUILDERS["resnet"](), x)
    assert 0.5 <= planned / estimated <= 1
