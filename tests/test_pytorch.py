"""PyTorch modules that run in PyTorch, behind a callback."""

import dataclasses
import gc
import time
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cw_jax as cw
from cw_jax._jaxpr import jaxprs
from cw_jax._jaxpr.tracing import trace
from cw_jax.core.record import describe_plainly
from cw_jax.models.tracing_context import Tracing, during
from tests.known import BASELINES, X, assert_close_above, compilations, run, three_classes

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
# PyTorch 2.16 has no public way to make TorchScript, but users of older versions have such modules.
script, jit_trace, freeze = torch.jit._script.script, torch.jit._trace.trace, torch.jit._freeze.freeze
ATTACK = cw.attacks.minimal("l2", passes=100)
SLOPE = [[4, 2, 2, 1]]  # Of logit 1.
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:.*quantize.*deprecated", "ignore:Converting a tensor", "ignore:`torch.jit"
)


class Custom(nn.Module):
    """Runs `function(self, x)`, with the linear model as `self.net`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.net = function, linear()
        for name, layer in layers.items():
            self.register_buffer(name, layer) if torch.is_tensor(layer) else self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


def called_back(module):
    return cw.models.from_torch(module, translate=False)


def slope(model, x=X):
    return jax.grad(lambda x: model(x)[:, 1].sum())(x)


def declared_bits(module, x=X):
    equations = jaxprs.equations(jax.make_jaxpr(called_back(module))(x))
    (bits,) = (eqn.params["mantissa_bits"] for eqn in equations if eqn.primitive.name == "reduce_precision")
    return bits


def state(module):
    tensors = {name: tensor.tolist() for name, tensor in module.state_dict().items()}
    return tensors, [layer.training for layer in module.modules()]


@pytest.fixture
def module():
    return linear()


def linear():
    layer, (weights, bias) = torch.nn.Linear(4, 3), three_classes().args
    layer.load_state_dict({"weight": torch.tensor(np.array(weights.T)), "bias": torch.tensor(np.array(bias))})
    return layer


def test_values_and_gradients_match_pytorch_on_nchw():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(36, 5))
    x = torch.rand(2, 3, 5, 5, requires_grad=True)
    net(x).square().sum().backward()
    gradient = jax.grad(lambda x: (called_back(net)(x) ** 2).sum())(x.detach().numpy())
    np.testing.assert_allclose(gradient, x.grad, atol=1e-6)


@pytest.mark.slow
def test_one_forward_pass_for_each_gradient(module):
    rows = []
    module.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    result = run(ATTACK, called_back(module), np.repeat(X, 8, 0))
    assert_close_above(result.distance, 0.2)
    assert sum(rows) < 1.1 * result.passes.sum() and module.weight.grad is None


@pytest.mark.slow
def test_new_weights_are_used_without_compiling(module):
    run(ATTACK, called_back(module), X)
    module.bias.data[1] += 0.5
    with compilations() as seen:
        result = run(ATTACK, called_back(module), X)
    assert seen == []
    assert_close_above(result.distance, 0.1)


@pytest.mark.parametrize(("name", "minimum"), [("deepfool", 0.2), ("fgs", 1 / 9)])
@pytest.mark.slow
def test_attacks_that_take_several_gradients_or_none(module, name, minimum):
    assert_close_above(
        run(BASELINES[name], called_back(module), X, targets=None if name != "fgs" else 1).distance,
        minimum,
        0.03,
    )


@pytest.mark.slow
def test_a_checkpoint_notices_new_weights(module, tmp_path):
    first, again = (run(ATTACK, called_back(module), X, checkpoint=tmp_path) for _ in range(2))
    assert np.array_equal(first.x, again.x)
    module.bias.data[1] -= 0.1
    with pytest.raises(ValueError, match="differs in its model"):
        run(ATTACK, called_back(module), X, checkpoint=tmp_path)


def test_what_a_checkpoint_digests_does_not_depend_on_the_module_object():
    first, second = (trace(called_back(net), X).program.fingerprint for net in (linear(), linear()))
    assert first != second and describe_plainly(first) == describe_plainly(second)


# Precision.


@pytest.mark.slow
def test_successes_hold_under_the_callers_autocast():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 3))
    net[0].weight.data *= 8
    x, dtypes = torch.rand(8, 4).numpy(), set()
    net.register_forward_hook(lambda _, args, output: dtypes.add(output.dtype))
    with torch.autocast("cpu"):
        result = run(ATTACK, called_back(net), x)
        assert result.success.all() and np.all(net(torch.tensor(result.x)).argmax(1).numpy() != result.label)
        with compilations() as seen:
            run(ATTACK, called_back(net), x)
    assert seen == [] and dtypes == {torch.bfloat16}


def test_each_autocast_state_has_its_own_program(module):
    model, x = called_back(module), X + np.float32(0.0123)
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            logits = jax.jit(lambda traced: traced(x))(trace(model, x))
            np.testing.assert_array_equal(logits, module(torch.tensor(x)).float().detach())


def test_the_callers_autocast_block_can_still_train(module):
    with torch.autocast("cpu"):
        called_back(module)(X).block_until_ready()
        module(torch.tensor(X)).sum().backward()
    np.testing.assert_array_equal(module.weight.grad, np.full((3, 4), 0.5))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.slow
def test_the_caller_may_have_gradients_off(module, mode):
    with mode():
        np.testing.assert_array_equal(slope(called_back(module)), SLOPE)
        assert_close_above(run(ATTACK, called_back(linear()), X).distance, 0.2)
        assert not torch.is_grad_enabled()


def inner_autocast(self, x):
    with torch.autocast("cpu"):
        return self.net(x).float()


class Halved(nn.Module):
    def forward(self, x):
        return x.half().float()


ROUNDING = {
    "float32": (linear, 23),
    "float64 without x64": (lambda: linear().double(), 23),
    "bfloat16": (lambda: linear().bfloat16(), 7),
    "autocast": (lambda: Custom(inner_autocast), 7),
    "cast": (lambda: nn.Sequential(Halved(), linear()), 10),
    "scripted cast": (lambda: script(nn.Sequential(Halved(), linear())), 10),
    "frozen bfloat16": (lambda: freeze(script(linear().bfloat16().eval())), 7),
    "only stored in half": (lambda: Custom(lambda self, x: self.net(x) @ self.w.T.float(), w=torch.eye(3).half()), 23),
}


@pytest.mark.parametrize("name", ROUNDING)
def test_the_coarsest_type_in_use_is_declared(name):
    build, bits = ROUNDING[name]
    assert declared_bits(build()) == bits


def test_a_recurrent_modules_logits_are_taken_with_cudnn():
    from cw_jax.models.pytorch.runner import Runner

    enabled, module = [], Custom(lambda self, x: enabled.append(torch.backends.cudnn.enabled) or self.net(x))
    runner = dataclasses.replace(Runner.of(module, X.dtype), recurrent=True)
    runner.logits(X), runner.graph(X)
    assert enabled == [True, False]


def test_tf32_is_declared_only_where_allowed(monkeypatch):
    from cw_jax.models.pytorch.operations import reduced_float32_bits

    def bits(device_type):
        return [reduced_float32_bits(f"aten::{name}", device_type) for name in ("addmm", "convolution", "add")]

    assert bits("cuda") == [None, 10, None]
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    monkeypatch.setattr(torch.backends.cudnn, "conv", SimpleNamespace(fp32_precision="ieee"))
    assert bits("cuda") == [10, None, None] and bits("cpu") == [None] * 3


@pytest.mark.slow
def test_float64_is_kept(module):
    x = X.astype(np.float64) + 1e-12
    with jax.enable_x64(True):
        assert declared_bits(module, x) == 23 and slope(called_back(module), x).dtype == np.float64
        model = called_back(module.double())
        assert declared_bits(module, x) == 52
        np.testing.assert_allclose(model(x), module(torch.tensor(x)).detach(), rtol=1e-15)
        result = run(ATTACK, model, x)
    assert result.x.dtype == np.float64
    assert_close_above(result.distance, 0.2)


# Missing gradients.


def dynamic_int8():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(linear()))


def static_int8():
    quantization = torch.ao.quantization
    net = quantization.QuantWrapper(linear()).eval()
    net.qconfig = quantization.default_qconfig
    quantization.prepare(net, inplace=True)(torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 4))
    return quantization.convert(net)


NO_GRADIENT = {
    "no_grad": (lambda: Custom(torch.no_grad()(lambda self, x: self.net(x))), "no_grad"),
    "inference_mode": (lambda: Custom(torch.inference_mode()(lambda self, x: self.net(x))), "inference_mode"),
    "detached output": (lambda: Custom(lambda self, x: self.net(x).detach()), "detach"),
    "detached input": (lambda: Custom(lambda self, x: self.net(x.detach())), "detach"),
    "NumPy": (lambda: Custom(lambda self, x: self.net(torch.tensor(x.detach().numpy()))), "NumPy"),
    "NumPy, undetached": (lambda: Custom(lambda self, x: self.net(torch.tensor(x.numpy()))), "numpy"),
    "static int8": (static_int8, "int8"),
    "dynamic int8": (dynamic_int8, "int8"),
    "int8, then float": (lambda: nn.Sequential(dynamic_int8(), nn.Linear(3, 3)), "int8"),
    "int8 beside float": (lambda: Custom(lambda self, x: self.net(x) + self.int8(x), int8=dynamic_int8()), "int8"),
    "no derivative": (lambda: Custom(lambda self, x: self.net(torch.special.zeta(x + 2, 1))), "zeta"),
}


@pytest.mark.parametrize("name", NO_GRADIENT)
def test_a_missing_gradient_is_an_error_only_when_asked_for(module, name):
    build, cause = NO_GRADIENT[name]
    net = build()
    model = called_back(net)
    with torch.no_grad():
        np.testing.assert_array_equal(model(X), net(torch.tensor(X)))
    np.testing.assert_array_equal(slope(cw.models.bpda(model, called_back(module))), SLOPE)
    for ask in (slope, lambda m: run(ATTACK, m, X), lambda m: ATTACK(m, X), lambda m: cw.evaluate(m, X, [0])):
        with pytest.raises(ValueError, match=f"{cause}.*cw.models.bpda"):
            ask(model)


@pytest.mark.parametrize("build", [static_int8, dynamic_int8])
@pytest.mark.slow
def test_int8_is_attacked_with_a_float_gradient(module, build):
    net = build()
    result = run(ATTACK, cw.models.bpda(called_back(net), called_back(module)), X)
    assert result.success.all() and net(torch.tensor(result.x)).argmax() == 1
    assert result.distance == pytest.approx(0.2, rel=0.15)


@pytest.mark.slow
def test_a_detector_that_says_yes_or_no_needs_no_gradient():
    detector = called_back(NO_GRADIENT["NumPy, undetached"][0]())
    model = cw.models.guarded(three_classes(), lambda x, logits: detector(x)[:, 1] < 5)
    assert_close_above(run(ATTACK, model, X).distance, 0.2)


def test_a_straight_through_gradient_is_used():
    net = Custom(lambda self, x: self.net(x + (x.round() - x).detach()))
    np.testing.assert_array_equal(slope(called_back(net)), SLOPE)


# Training mode.


class Normalise(nn.BatchNorm1d):
    pass


def instance_norm():
    return nn.Sequential(nn.Unflatten(1, (1, 4)), nn.InstanceNorm1d(1, track_running_stats=True), nn.Flatten())


def moving_mean(self, x):
    if self.training:
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
    return self.net(x - self.mean)


TRAINING = {
    "dropout": lambda: nn.Sequential(nn.Dropout(), linear()),
    "functional dropout": lambda: Custom(lambda self, x: self.net(functional.dropout(x, 0.01, self.training))),
    "RNN dropout": lambda: Custom(lambda self, x: self.rnn(x[None])[0][0], rnn=nn.LSTM(4, 3, 2, dropout=0.5)),
    "batch norm subclass": lambda: nn.Sequential(Normalise(4), linear()),
    "instance norm": instance_norm,
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(linear()),
    "replaced buffer": lambda: Custom(moving_mean, mean=torch.zeros(4)),
    "scripted batch norm": lambda: script(nn.Sequential(nn.BatchNorm1d(4), linear())),
    "scripted subclass": lambda: script(nn.Sequential(Normalise(4), linear())),
    "scripted instance norm": lambda: script(instance_norm()),
    "scripted dropout": lambda: script(nn.Sequential(nn.Dropout(), linear())),
}


@pytest.mark.parametrize("name", TRAINING)
def test_training_mode_is_refused_untouched(name):
    net = TRAINING[name]()
    before = state(net)
    with pytest.raises(ValueError, match=r"training mode.*eval\(\)"):
        run(ATTACK, called_back(net), X)
    assert state(net) == before
    np.testing.assert_allclose(called_back(net.eval())(X), net(torch.tensor(X)).detach(), atol=1e-6)


def test_training_mode_fixed_by_tracing_is_refused_untouched():
    net = jit_trace(nn.BatchNorm1d(4), torch.rand(2, 4), check_trace=False).eval()
    before = state(net)
    with pytest.raises(ValueError, match="torch.jit.trace"):
        called_back(net)(X)
    assert state(net) == before


def test_lazy_layers_are_refused_untouched():
    net = nn.LazyLinear(3)
    with pytest.raises(ValueError, match="lazy"):
        called_back(net)(X)
    assert net.has_uninitialized_params()


def count_calls(self, x):
    self.calls += 1
    self.net.weight.data = self.net.weight.data.clamp(max=3)
    self.cache = x
    return self.net(x)


def test_tracing_changes_nothing_and_refuses_only_what_depends_on_the_mode():
    net = nn.Sequential(nn.Dropout(0), Custom(count_calls, calls=torch.zeros(())))
    before = state(net)
    assert jax.eval_shape(lambda x: slope(called_back(net), x), X).shape == X.shape
    assert state(net) == before and not hasattr(net[1], "cache")


# Kinds of module.

ODD = {
    "in place": lambda: Custom(lambda self, x: self.net(x.sub_(0.25).add_(0.25))),
    "frozen": lambda: freeze(script(linear().eval())),
    "frozen trace": lambda: freeze(jit_trace(Custom(lambda s, x: s.net(x * 1.0)).eval(), torch.tensor(X))),
    "squeezed logits": lambda: Custom(lambda self, x: self.net(x).squeeze()),
    "squeezed lone logit": lambda: Custom(lambda self, x: self.net(x)[:, 1].squeeze()),
    "squeezed features": lambda: Custom(lambda self, x: self.net(x[..., None].squeeze()).log_softmax(1)),
}


@pytest.mark.parametrize("name", ODD)
@pytest.mark.slow
def test_unusual_modules(name):
    assert_close_above(run(ATTACK, called_back(ODD[name]()), X).distance, 0.2)


def test_a_compiled_module_stays_compiled():
    compiled = []
    net = torch.compile(Custom(lambda self, x: self.net(x)), backend=lambda graph, _: compiled.append(graph) or graph)
    np.testing.assert_array_equal(slope(called_back(net)), SLOPE)
    assert compiled


@pytest.mark.slow
def test_the_direct_call_and_evaluate():
    net = nn.Sequential(Custom(lambda self, x: self.net(x.mul_(1)).squeeze()))
    with torch.inference_mode():
        assert_close_above(ATTACK(called_back(net), X).distance, 0.2)
        evaluation = cw.evaluate(called_back(net), X, [0], "l2", passes=100, progress=False)
    assert_close_above(evaluation.distances["l2"], 0.2)


@pytest.mark.parametrize(("sample", "seen"), [(None, 0.5), (np.full(4, 7.0), 7), (np.full(5, 7.0), 0.5)])
def test_trial_runs_use_the_sample_input(module, sample, seen):
    values = set()
    module.register_forward_pre_hook(lambda _, args: values.update(args[0].flatten().tolist()))
    with during(Tracing(sample)):
        trace(called_back(module), X)
    assert values == {seen}


# Lifetime.


@pytest.mark.slow
def test_the_model_owns_the_module_and_compiled_programs_do_not():
    model = called_back(net := linear())
    alive = [weakref.ref(net), weakref.ref(net.weight)]
    del net
    gc.collect()
    assert_close_above(run(ATTACK, model, X).distance, 0.2)
    jax.block_until_ready(jax.vjp(model, X)[0])  # Leaves a graph behind.
    del model
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_the_module_outlives_a_call_that_is_still_running():
    def slowly(self, x):
        time.sleep(0.05)
        return self.net(x)

    model = called_back(Custom(slowly))
    traced, apply = trace(model, X), jax.jit(lambda traced, big: traced(X + 0 * (big @ big).sum()))
    big = jnp.ones((500, 500))
    expected, *later = (apply(traced, big @ big) for _ in range(4))
    del model
    np.testing.assert_array_equal(later, [expected] * 3)


# Modules that draw their own noise.


def test_noise_is_not_refused(module):
    dropout = nn.Sequential(nn.Dropout(), module).eval()
    dropout[0].train()
    noisy = Custom(lambda self, x: self.net(x + torch.randn_like(x)))
    masked = Custom(lambda self, x: self.net(x * torch.bernoulli(torch.full_like(x, 0.5))))
    for net in (dropout, noisy, masked):
        assert len(np.unique(called_back(net)(np.repeat(X, 64, 0)), axis=0)) > 4


def test_gradients_belong_to_the_draw_that_gave_the_value():
    model = called_back(Custom(lambda self, x: x * torch.rand_like(x)))

    def value_and_jacobian(x):
        value, pull_back = jax.vjp(lambda x: model(x[None])[0], x)
        return value, jax.vmap(pull_back)(jnp.eye(4))[0]

    x = np.repeat(X, 3, 0)
    value, gradient = jax.value_and_grad(lambda x: model(x).sum())(x)
    assert value == pytest.approx((gradient * x).sum())
    values, jacobians = jax.jit(jax.vmap(value_and_jacobian))(x)
    np.testing.assert_allclose(values, jacobians @ X[0])


PROBABILITIES = {
    "softmax": lambda z: z.softmax(1),
    "sigmoid": lambda z: torch.sigmoid(z[:, 1:2]).squeeze(1),
    "log sigmoid": lambda z: nn.functional.logsigmoid(z[:, 1]),
    "sigmoids by hand": lambda z: 1 / (1 + torch.exp(-z)),
    "bfloat16": lambda z: z.bfloat16().softmax(1),
    "from a logarithm": lambda z: 100 * z.log_softmax(1).exp(),
    "guarded logarithm": lambda z: (z.softmax(1) + 1e-8).log(),
    "a pair": lambda z: torch.cat([1 - (p := z[:, 1:2].sigmoid()), p], 1),
    "an ensemble": lambda z: torch.stack([z.softmax(1), (2 * z).softmax(1)]).mean(0),
    "in place": lambda z: (z / 1000).softmax(1).clone().mul_(1),
}


@pytest.mark.parametrize("name", PROBABILITIES)
@pytest.mark.slow
def test_saturated_probabilities_give_the_distance_of_the_logits(name):
    module = Custom(lambda self, x: PROBABILITIES[name](1000 * self.net(x))).eval()
    model = called_back(jit_trace(module, torch.tensor(X)) if name == "sigmoid" else module)
    result = run(BASELINES["deepfool"], model, X, [0])
    assert_close_above(result.distance, 0.2, 0.06 if name == "bfloat16" else 0.03)
    assert "logits recovered" in result.record.substitutions
    outputs = module(torch.tensor(np.r_[X, result.x])).detach().float().numpy()
    np.testing.assert_allclose(model(np.r_[X, result.x]), outputs, rtol=1e-2, atol=1e-6)
    assert outputs[1].argmax() == 1 if outputs.ndim == 2 else outputs[1] > (np.log(0.5) if "log" in name else 0.5)


def test_a_logit_that_stays_between_0_and_1_is_still_a_logit():
    model = called_back(Custom(lambda self, x: self.net(x)[:, 1]).eval())
    assert run(BASELINES["fgs"], model, X + 0.17, bounds=(0.62, 0.72)).status == cw.Status.NOT_FOUND


@pytest.mark.slow
def test_a_module_that_draws_its_own_noise_is_fooled_at_the_rate_asked_for():
    torch.manual_seed(0)
    noisy = Custom(lambda self, x: self.net(x + 0.02 * torch.randn_like(x))[:, 1]).eval()
    result = run(cw.attacks.minimal(), cw.models.eot(called_back(noisy)), X, [0])
    assert (noisy(torch.tensor(result.x).repeat(2000, 1)) > 0).float().mean() >= 0.9 and result.distance[0] < 0.26
