"""The CPU's replacements against XLA's own operations."""

import importlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cw_jax as cw
from cw_jax._jaxpr import cpu, replacing
from tests.known import quick


def assert_same_when_tuned(function, *shapes, hot=True):
    random = np.random.default_rng(0)
    args = [random.normal(size=shape).astype(np.float32) for shape in shapes]

    def outputs(*args):
        value, pull_back = jax.vjp(function, *args)
        return value, *pull_back(jnp.cos(jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape))

    with jax.default_device(jax.devices("cpu")[0]):
        tuned = jax.jit(lambda *args: cpu.tuned(lambda: outputs(*args), hot=hot))(*args)
        with jax.enable_x64(True):
            exact = jax.device_get(jax.jit(outputs)(*map(np.float64, args)))
        for got, expected in zip(tuned, exact, strict=True):
            np.testing.assert_allclose(got, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize("seed", quick(range(36), *range(18)))
def test_random_convolutions(seed):
    random = np.random.default_rng(seed)
    rank, groups = (1, 2, 2, 2, 2, 3)[seed % 6], random.choice([1, 1, 1, 1, 2, 6])
    inputs, outputs = random.choice([1, 3, 8, 32], 2) if groups == 1 else (1, random.choice([1, 3]))
    space, kernel = random.integers(9, 13, rank), random.integers(1, 5, rank)
    strides, rhs_dilation = random.choice([1, 1, 2, 3], rank), random.choice([1] * 7 + [2], rank)
    padding = [tuple(map(int, random.integers(-1, 4, 2))) for _ in range(rank)]
    letters = "HWD"[:rank]
    if seed % 2:
        layout = (f"N{letters}C", f"{letters}IO", f"N{letters}C")
        shapes = (2, *space, inputs * groups), (*kernel, inputs, outputs * groups)
    else:
        layout = (f"NC{letters}", f"OI{letters}", f"NC{letters}")
        shapes = (2, inputs * groups, *space), (outputs * groups, inputs, *kernel)

    def convolve(x, w):
        return lax.conv_general_dilated(
            x, w, strides.tolist(), padding, None, rhs_dilation.tolist(), layout, int(groups)
        )

    assert_same_when_tuned(convolve, *shapes, hot=seed % 9 > 0)


def same_convolution(x, w):
    space = "HW"[: x.ndim - 2]
    return lax.conv_general_dilated(
        x, w, [1] * len(space), "SAME", None, None, (f"N{space}C", f"{space}IO", f"N{space}C")
    )


@pytest.mark.parametrize(
    "shapes", [((3, 13, 10, 32), (3, 3, 32, 40)), ((2, 12, 9, 32), (3, 2, 32, 16)), ((4, 99, 32), (3, 32, 32))]
)
def test_shapes_that_take_winograd(shapes):
    assert_same_when_tuned(same_convolution, *shapes)


@pytest.mark.parametrize(
    ("kernel", "stride", "channels", "groups"),
    [(1, 2, 128, 1), (3, 2, 128, 1), (2, 3, 128, 1), (3, 1, 256, 1), (5, 2, 6, 6), (2, 3, 6, 6)],
)
def test_wide_and_depthwise_convolutions(kernel, stride, channels, groups):
    weights = np.random.default_rng(0).normal(size=(kernel, kernel, channels // groups, channels)).astype(np.float32)
    assert_same_when_tuned(lambda x: convolving(stride, groups)(x, weights.astype(x.dtype)), (1, 7, 8, channels))


def channels_first_net(x, w):
    """Each step but the last has a channels-last form."""
    y = jax.nn.relu(lax.conv(x[None], w, (1, 1), "SAME") * jnp.arange(4.0)[:, None, None] + 0.1)
    y = lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 3, 2), (1, 1, 2, 1), "SAME")
    y = y * jax.nn.sigmoid(y.mean((2, 3)))[..., None, None]
    y = jnp.concatenate([y[:, 1:3, ::2], jnp.pad(y, [(0, 0), (1, 0), (0, 0), (0, 0)])[:, :, ::2]], 1)
    y = lax.reduce_window(y, 0.0, lax.add, (1, 1, 2, 1), (1, 1, 1, 1), "VALID")
    return lax.conv(y[:, 2:5], w, (1, 2), "SAME").reshape(-1)


def test_a_channels_first_net():
    assert_same_when_tuned(jax.vmap(channels_first_net, (0, None)), (2, 3, 11, 4), (4, 3, 3, 3))


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((2, 2), (2, 2), "VALID"),
        ((2, 3), (2, 3), "SAME"),
        ((3, 3), (2, 2), "SAME"),
        ((2, 2), (3, 1), "VALID"),
        ((5, 5), (1, 1), "SAME"),
    ],
)
def test_max_pooling_with_ties(window, strides, padding):
    def pool(x):
        tied = x + lax.stop_gradient(jnp.round(x) - x)
        return lax.reduce_window(tied, -jnp.inf, lax.max, (1, *window, 1), (1, *strides, 1), padding)

    assert_same_when_tuned(pool, (2, 9, 11, 3))


def test_convolutions_are_reached_inside_jit_custom_rules_scan_and_remat():
    @jax.custom_jvp
    def layer(x, w):
        return same_convolution(x, w)

    layer.defjvp(lambda primals, tangents: jax.jvp(same_convolution, primals, tangents))

    def net(x, kernels):
        return lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(jax.jit(layer)(x, w) / 9), None)), x, kernels)[0]

    shapes = (2, 6, 6, 3), (2, 3, 3, 3, 3)
    assert_same_when_tuned(net, *shapes)
    gradient = jax.jit(lambda x, w: cpu.tuned(lambda: jax.grad(lambda x: net(x, w).sum())(x)))
    lowered = gradient.trace(*map(np.ones, shapes)).lower(lowering_platforms=("cpu",)).as_text()
    assert "stablehlo.convolution" not in lowered


def convolving(stride=1, groups=1):
    layout = ("NHWC", "HWIO", "NHWC")
    return lambda x, w: lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", None, None, layout, groups)


def pooling(size):
    return lambda x, w: lax.reduce_window(x, -jnp.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), "VALID")


@pytest.mark.parametrize(
    ("module", "form", "layer", "channels", "kernel"),
    [
        ("convolution", "winograd", convolving(), 32, (3, 3, 32, 32)),
        ("convolution", "_two_columns_at_once", convolving(), 16, (5, 5, 16, 16)),
        ("convolution", "_wide_product", convolving(), 16, (3, 3, 16, 16)),
        ("convolution", "_product_then_shift", convolving(), 3, (3, 3, 3, 32)),
        ("convolution", "_transposed", convolving(stride=2), 8, (3, 3, 8, 8)),
        ("convolution", "_phase_by_phase", convolving(stride=2), 128, (1, 1, 128, 128)),
        ("convolution", "_depthwise", convolving(groups=8), 8, (3, 3, 1, 8)),
        ("convolution", "_native", convolving(), 32, (5, 5, 32, 32)),
        ("channels_last", "evaluate", lambda x, w: lax.conv(x, w, (1, 1), "SAME"), 2, (4, 17, 3, 3)),
        ("pooling", "_spread_tiles", pooling(2), 2, ()),
        ("pooling", "_spread_overlapping", pooling(3), 2, ()),
        ("storing", "stored", lambda x, w: x + convolving()(x, w), 8, (3, 3, 8, 8)),
    ],
)
def test_each_rewrite_fires_inside_an_attack(module, form, layer, channels, kernel):
    module, weights = importlib.import_module(f"cw_jax._jaxpr.cpu.{module}"), np.ones(kernel, np.float32)
    replacing._jitted.cache_clear()
    with mock.patch.object(module, form, wraps=getattr(module, form)) as rewrite, jax.default_device("cpu"):
        x = np.zeros((1, 17, 17, channels), np.float32)
        stepper = cw.baselines.igs().stepper(lambda x: layer(x, weights)[:, 0, :2, 0], x)
        jax.eval_shape(stepper.step, jax.eval_shape(stepper.init))
    replacing._jitted.cache_clear()
    assert rewrite.called
