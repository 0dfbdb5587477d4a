"""A second argument for the model, with a row for each input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cw_jax as cw
from tests import known
from tests.known import assert_close_above, quick, run

SEQUENCES, LENGTHS = np.full((5, 4), 0.25, np.float32), np.array([1, 2, 3, 4, 2])
MINIMA = 0.25 * np.sqrt(LENGTHS)
MINIMAL = cw.attacks.minimal("l2", passes=100)


def by_mean(x, length):
    """Class 1 wins once the mean of the first `length` values is above a half."""
    return jnp.sum(x - 0.5, 1, where=jnp.arange(4) < length[:, None], keepdims=True)


@pytest.mark.parametrize("name", quick(["minimal-l2", "l2", "l0", *known.BASELINES], "minimal-l2"))
def test_each_input_has_its_own(name):
    result = run(known.ALL[name], by_mean, SEQUENCES, context=LENGTHS.tolist(), chunk_size=2)
    assert np.all(by_mean(result.x, LENGTHS)[result.success] > 0) and result.success.sum() >= (
        1 if name == "jsma" else 5
    )
    if name in ("l2", "minimal-l2"):
        assert_close_above(result.distance, MINIMA)


MODELS = {
    "probabilities": lambda x, given: jax.nn.sigmoid(500 * by_mean(x, given["length"])),
    "rounding": cw.models.substitute_gradients(lambda x, given: by_mean(jnp.round(x * 1000) / 1000, given["length"])),
    "bpda": cw.models.bpda(*[lambda x, given: by_mean(x, given["length"])] * 2),
    "noise": cw.models.eot(lambda x, given, key: by_mean(x + 1e-3 * jax.random.normal(key, x.shape), given["length"])),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_a_pytree_passes_through_the_wrappers(name):
    context = {"length": LENGTHS, "unused": np.ones((5, 2, 3), bool)}
    result = run(cw.attacks.minimal("l2"), MODELS[name], SEQUENCES, context=context)
    np.testing.assert_allclose(result.distance, MINIMA, 0.05)


@pytest.mark.slow
def test_under_jit_and_in_the_other_calls(tmp_path):
    traced = jax.jit(lambda x, lengths: MINIMAL(by_mean, x, context=lengths).distance)
    assert_close_above(traced(SEQUENCES, LENGTHS), MINIMA)
    assert_close_above(cw.target_cases(MINIMAL, by_mean, SEQUENCES, context=LENGTHS).best.distance, MINIMA)
    evaluation = cw.evaluate(by_mean, SEQUENCES, [0] * 5, budgets={"l2": [0.3, 0.45]}, context=LENGTHS, progress=False)
    assert [evaluation.robust_accuracy("l2", budget).value for budget in (0.3, 0.45)] == [0.8, 0.2]
    run(MINIMAL, by_mean, SEQUENCES, context=LENGTHS, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="differs in its data"):
        run(MINIMAL, by_mean, SEQUENCES, context=LENGTHS[::-1], checkpoint=tmp_path)


@pytest.mark.parametrize("translate", [True, False])
@pytest.mark.slow
def test_a_pytorch_module(translate):
    torch = pytest.importorskip("torch")

    class ByMean(torch.nn.Module):
        def forward(self, x, length):
            return (x - 0.5).cumsum(1).gather(1, length[:, None] - 1)

    model = cw.models.from_torch(ByMean().eval(), translate=translate)
    result = run(MINIMAL, model, SEQUENCES, context=torch.tensor(LENGTHS))
    assert_close_above(result.distance, MINIMA)
    assert ("translated" in result.record.framework) == translate


@pytest.mark.parametrize(
    ("model", "context", "message"),
    [
        (by_mean, None, "length.*as context"),
        (by_mean, LENGTHS[:2], "a row for each of the 5"),
        (by_mean, ["a"] * 5, "must hold numbers"),
        (cw.models.black_box(lambda x: x), LENGTHS, "black box takes no context"),
    ],
)
def test_a_bad_context_names_its_cause(model, context, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(MINIMAL, model, SEQUENCES, context=context)
