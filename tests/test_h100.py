"""XLA's GPU compiler on every attack. These need the extra `h100`, and JAX_PLATFORMS=cpu."""

import jax
import numpy as np
import pytest

import cw_jax as cw
from experiments.benchmark import compiler_suites, h100, timing_models
from tests.known import ALL

pytest.importorskip("jax_cuda13_plugin")
pytestmark = pytest.mark.slow
ATTACKS = [*ALL.values(), *(cw.attacks.within(norm, 2.0) for norm in ("l2", "linf", "l1", "l0"))]
X = cw.zoo.digits(16)[0]


@pytest.mark.parametrize("norm", sorted({attack.norm for attack in ATTACKS}))
def test_every_attack_compiles(norm, mnist):
    """In one program, the attacks of a norm share most of their kernels."""
    attacks = [attack for attack in ATTACKS if attack.norm == norm]
    with h100.shaping_programs():
        program = h100.compiled(lambda model, x: [attack(model, x, levels=256).x for attack in attacks], mnist, X)
    assert "cudnn" in program.as_text()


def test_the_search_without_gradients_compiles(mnist):
    with h100.shaping_programs():
        program = h100.compiled(lambda x: ALL["minimal-l2"](lambda x: mnist(jax.numpy.round(4 * x) / 4), x).x, X)
    assert "cudnn" in program.as_text()


def test_a_step_has_few_launches_and_seldom_waits(mnist):
    step = compiler_suites.in_one_step(ALL["minimal-l2"], mnist, X)
    assert 0 < step["launches"] - compiler_suites.model_launches(mnist, X) <= 55
    assert step["waits"] == 1 / 8


@pytest.mark.parametrize("name", ["resnet", "transformer"])
def test_a_lane_takes_between_half_and_all_of_its_estimate(name):
    x = np.tile(timing_models.inputs(name), (2, 1, 1, 1))
    planned, estimated = compiler_suites.lane_memory(ALL["minimal-l2"], timing_models.BUILDERS[name](), x)
    assert 0.5 <= planned / estimated <= 1
