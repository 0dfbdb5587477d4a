"""PyTorch modules translated to JAX, against PyTorch itself."""

import jax
import numpy as np
import pytest

import cw_jax as cw
from tests.known import X, assert_close_above, compilations, quick, run, three_classes
from tests.test_pytorch import ATTACK, Custom, linear

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
TRANSLATED = "PyTorch, translated to JAX"


def assert_same(module, shape, tolerance=1e-5):
    from cw_jax.models.pytorch.runner import Runner
    from cw_jax.models.pytorch.translation.exporting import exported

    x = torch.rand(shape, requires_grad=True)
    graph = exported(Runner.of(module, np.dtype("float32")), x.detach().numpy())
    expected = getattr(output := module(x), "logits", output)
    weights = torch.randn(expected.shape)

    @jax.jit
    def translation(x):
        output, pull_back = jax.vjp(graph.with_weights_of(module, False), x)
        return output, pull_back(weights.numpy())[0]

    gradient = torch.autograd.grad(expected, x, weights)[0]
    with jax.default_matmul_precision("highest"):
        ours = translation(x.detach().numpy())
    for mine, theirs, factor in zip(ours, (expected.detach(), gradient), (1, 30), strict=True):
        assert mine.shape == theirs.shape
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=factor * tolerance * theirs.abs().max().item())
    return graph


def unsettled(module):
    """Fresh layers have zeros and ones, which would hide a slip."""
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim < 2 or "layer_scale" in name:
            tensor += 0.2 * torch.rand_like(tensor)
    return module.eval()


def assigned(x):
    y = x.clone()
    y[:, 1], y[..., ::2] = 2 * x[:, 0], x[..., ::2] ** 2
    y[:, [0, 2]] += x[:, 1:3]
    return y


def each(*functions):
    """Each takes an input of shape (2, 4, 7, 6), or is a layer that does."""

    def build():
        layers = {str(n): layer for n, layer in enumerate(functions) if isinstance(layer, nn.Module)}
        return Custom(lambda self, x: torch.cat([(f(x) + 0 * x.sum()).flatten() for f in functions]), **layers)

    return build


def states(layer):
    return Custom(lambda self, x: torch.cat([t.flatten() for t in jax.tree.leaves(self.rnn(x[0]))]), rnn=layer)


ORDER = torch.tensor([3, 0, 0, 2])
ARITHMETIC = """abs acos asin asinh atan atanh ceil cos cosh erf exp expm1 floor isinf isnan log log10 log1p log2 neg
reciprocal relu round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc""".split()  # noqa: SIM905
OPERATORS = {
    "arithmetic": each(
        *(lambda x, name=name: getattr(torch, name)(0.1 + 0.8 * x) for name in ARITHMETIC),
        *(lambda x, name=name: getattr(torch, name)(x, 1 + x.flip(1)) for name in ("atan2", "add", "sub", "pow")),
        *(lambda x, name=name: getattr(torch, name)(x, x.flip(1)) for name in ("maximum", "minimum")),
        lambda x: (x + 2).acosh() + 2**x + x.fmod(0.3) + (x - 0.5).remainder(0.3) + x.round(decimals=1),
        lambda x: torch.add(x, x**2, alpha=2) - torch.sub(1, x, alpha=3) + x.clamp(0.2, 0.7) + x.clamp(max=x.flip(2)),
        lambda x: (x - 0.5).div(0.1, rounding_mode="floor") + (x - 0.5).div(0.1, rounding_mode="trunc") + 1 / (1 + x),
        lambda x: x * x.detach() + (5 * x).int() / 2 + torch.ones_like(x),
    ),
    "logic": each(
        *(
            lambda x, name=name: getattr(torch, name)((4 * x).floor(), 2)
            for name in ("eq", "ne", "lt", "le", "gt", "ge")
        ),
        *(
            lambda x, name=f"{kind}_{name}": getattr(torch, name)(x > 0.3, x.flip(1) < 0.6)
            for kind in ("logical", "bitwise")
            for name in ("and", "or", "xor")
        ),
        lambda x: torch.where(~(x > 0.5), x, x**2) + (x > 0.2).logical_not() + (x > 0.9).any(1, keepdim=True),
    ),
    "activations": each(
        *(
            lambda x, layer=layer: layer(8 * x - 4)
            for layer in (nn.ReLU6(), nn.LeakyReLU(0.1), nn.ELU(0.7), nn.SELU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU())
            + (nn.Mish(), nn.Hardswish(), nn.Hardsigmoid(), nn.Softplus(), nn.PReLU(), nn.Softmax(1), nn.LogSoftmax(2))
        )
    ),
    "reductions": each(
        *(lambda x, name=name: getattr(x, name)((1, -1)) for name in ("sum", "mean", "amax", "amin", "var", "std")),
        *(lambda x, name=name: getattr(x, name)() for name in ("sum", "mean", "max", "min", "argmax")),
        *(lambda x, name=name: getattr(x, name)(1, keepdim=True) for name in ("prod", "argmin", "logsumexp")),
        lambda x: sum(x.max(1)) + sum(x.min(1, keepdim=True))[:, 0] + x.var(1, correction=0) + x.cumsum(2)[:, 0],
        lambda x: sum(x.sort(1, descending=True))[:, :2] + sum(x.topk(2, 1, largest=False)) + F.normalize(x)[:, 1:3],
    ),
    "moves": each(
        lambda x: x.permute(0, 2, 3, 1).reshape(2, -1)[:, 3::2],
        lambda x: x[:, None, -1].expand(3, -1, 2, -1, -1).repeat(1, 2, 1, 1, 1)[:1].squeeze(),
        lambda x: torch.cat(x.split([1, 3], 1)[::-1], 1).roll(2, -1).diagonal(1, 2, 3),
        lambda x: x[:, ORDER] + x.index_select(1, ORDER) + x.gather(3, x.argsort(3)),
        lambda x: x.gather(1, ORDER.expand(1, 2, 3, 4)),
        lambda x: F.embedding((6 * x[0, 0]).long(), x[1, 1]),
        *(lambda x, mode=mode: F.pad(x, (1, 2, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
        lambda x: F.pad(x, (1, -2, 0, 3), value=0.5),
        lambda x: F.pixel_shuffle(x, 2),
        assigned,
    ),
    "products": each(
        nn.Linear(6, 3),
        nn.Linear(6, 3, bias=False),
        lambda x: x @ x.mT,
        lambda x: torch.addmm(x[0, 0, :, 0], x[0, 0], x[1, 1].T, beta=0.5, alpha=2) + x[0, 1] @ x[0, 2].T,
        lambda x: F.scaled_dot_product_attention(x, x.flip(0), x**2, is_causal=True),
    ),
    "convolutions": each(
        nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), groups=2),
        nn.Conv2d(4, 3, 2, padding="same", dilation=2, bias=False),
        nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, dilation=2),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 5, 2), nn.MaxPool1d(2), nn.AvgPool1d(2)),
        nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 2, 2), nn.MaxPool3d(2, 1), nn.AvgPool3d(2)),
    ),
    "pooling": each(
        *(pool(3, 2, 1, ceil_mode=ceil) for pool in (nn.MaxPool2d, nn.AvgPool2d) for ceil in (False, True)),
        nn.MaxPool2d(2, 3, 1, ceil_mode=True),
        nn.AvgPool2d((3, 2), 1, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d((3, 4)),
        *(nn.Upsample((9, 4), mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        nn.UpsamplingBilinear2d(scale_factor=1.5),
        lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
    ),
    "normalisation": each(
        nn.BatchNorm2d(4),
        nn.BatchNorm2d(4, affine=False),
        nn.InstanceNorm2d(4, affine=True),
        nn.GroupNorm(2, 4),
        nn.LayerNorm((7, 6)),
        nn.RMSNorm(6),
    ),
    "recurrence": each(
        states(nn.LSTM(6, 5, 2, bidirectional=True, batch_first=True)),
        states(nn.LSTM(6, 5, bias=False, proj_size=3)),
        states(nn.GRU(6, 5, 2, bidirectional=True)),
        states(nn.RNN(6, 5)),
    ),
}


@pytest.mark.parametrize("name", quick(OPERATORS, "convolutions"))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_operators(name):
    torch.manual_seed(0)
    assert_same(unsettled(OPERATORS[name]()), (2, 4, 7, 6))


ARCHITECTURES = {
    "wide ResNet": lambda models: models.ResNet(models.resnet.Bottleneck, [1, 1, 1, 1], width_per_group=128),
    "DenseNet": lambda models: models.DenseNet(8, (2, 2, 2), 16),
    "EfficientNet": lambda models: models.efficientnet_b0(),
    "MobileNet": lambda models: models.mobilenet_v3_small(),
    "ConvNeXt": lambda models: models.ConvNeXt(
        [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 2)]
    ),
    "ViT": lambda models: models.VisionTransformer(64, 16, 2, 2, 16, 32),
    "Swin": lambda models: models.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [3, 3]),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.slow
def test_architectures(name):
    torch.manual_seed(0)
    module = ARCHITECTURES[name](pytest.importorskip("torchvision").models)
    if name == "ViT":
        nn.init.normal_(module.heads.head.weight)
    assert_same(unsettled(module), (1, 3, 64, 64), 3e-4)


def test_a_bare_module_is_translated_and_follows_its_weights():
    module, rows = linear(), []
    module.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    result = run(ATTACK, module, X)
    assert_close_above(result.distance, 0.2)
    assert result.record.framework == TRANSLATED and TRANSLATED in str(result)
    assert sum(rows) < (50 if jax.default_backend() == "cpu" else 60)  # An accelerator's verdict has more padding.
    module.bias.data[1] += 0.5
    with compilations() as seen:
        assert_close_above(run(ATTACK, module, X).distance, 0.1)
    assert seen == []


@pytest.mark.slow
def test_a_translation_is_never_stale():
    module = Custom(lambda self, x: self.heads[self.task](x.clamp(max=self.most)) + self.shift)
    module.heads, module.task = nn.ModuleList([linear(), linear()]), 0
    module.most, module.shift = 1.0, torch.zeros(3)
    module.heads[1].bias.data[1] += 0.5
    assert_close_above(run(ATTACK, module, X).distance, 0.2)
    module.task = 1
    assert_close_above(run(ATTACK, module, X).distance, 0.1)
    module.shift[1] = -0.25
    assert_close_above(run(ATTACK, module, X).distance, 0.15)
    module.most = 0.55  # Now only the third class is within reach, and the input's own logits are the same.
    assert run(ATTACK, module, X).prediction == 2


@pytest.mark.slow
def test_under_the_users_jit_the_weights_stay_current():
    module = linear()
    model = cw.models.from_torch(module)
    inner, outer = jax.jit(model), jax.jit(lambda x: ATTACK(module, x).distance)
    for minimum in (0.2, 0.1):
        assert_close_above(outer(X), minimum)
        assert_close_above(run(ATTACK, inner, X).distance, minimum)
        module.bias.data[1] += 0.5


class Backwards(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return (256 * x).round() / 256

    @staticmethod
    def backward(context, gradient):
        return gradient


@pytest.mark.parametrize("order", quick([1, -1], 1))
def test_modules_that_differ_only_in_their_backward_share_no_translation(order):
    forwards = [(Backwards.apply, "its own backward"), (lambda x: (256 * x).round() / 256, TRANSLATED)]
    for forward, framework in forwards[::order]:
        module = Custom(lambda self, x, forward=forward: order * self.net(forward(x)))
        assert framework in ATTACK.stepper(module, X)._call.record().framework


CALLED_BACK = {
    "torch.export failed": lambda self, x: self.net(x if x.sum() > 0 else -x),
    "lgamma.default has no translation": lambda self, x: self.net(x) + 0 * (x + 1).lgamma().sum(1, keepdim=True),
    "its own backward": lambda self, x: self.net(Backwards.apply(x)),
    "half precision": lambda self, x: self.net(x.half().float()),
}


@pytest.mark.parametrize("reason", CALLED_BACK)
@pytest.mark.slow
def test_what_cannot_be_translated_is_called_back_and_says_why(reason, capfd):
    result = run(ATTACK, Custom(CALLED_BACK[reason]), X)
    assert_close_above(result.distance, 0.2, 0.05)
    assert "called back" in result.record.framework and reason in result.record.framework
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_a_wrong_translation_is_caught(monkeypatch):
    from cw_jax.models.pytorch.translation.operators import RULES

    monkeypatch.setitem(RULES, "sinh", jax.numpy.sin)
    result = run(ATTACK, Custom(lambda self, x: self.net(x.sinh().asinh())), X)
    assert_close_above(result.distance, 0.2)
    assert "other values" in result.record.framework


HIDDEN = {
    "rounding": lambda self, x: self.net((256 * x).round() / 256),
    "no_grad": torch.no_grad()(lambda self, x: self.net(x)),
    "detach": lambda self, x: self.net(x.detach()),
    "saturated softmax": lambda self, x: (1000 * self.net(x)).softmax(1),
    "a dict": lambda self, x: {"logits": self.net(x), "features": x},
}


@pytest.mark.parametrize("name", HIDDEN)
@pytest.mark.slow
def test_the_gradient_rules_reach_a_translated_module(name):
    result = run(ATTACK, Custom(HIDDEN[name]), X)
    assert result.distance == pytest.approx(0.2, rel=0.03) and result.record.framework == TRANSLATED


@pytest.mark.slow
def test_the_verdict_is_the_modules_own():
    def mixing(self, x):
        return self.net(x + x.mean(0) - x[:1])

    with pytest.raises(ValueError, match="mixes the rows"):
        run(ATTACK, Custom(mixing), X)


@pytest.mark.slow
def test_bare_modules_suit_the_wrappers_and_the_other_calls():
    for model in (cw.models.bpda(linear(), linear()), cw.models.guarded(linear(), lambda x, logits: x[:, 0] > 0)):
        assert_close_above(run(ATTACK, model, X).distance, 0.2)
    assert_close_above(ATTACK(linear(), torch.tensor(X)).distance, 0.2)
    evaluation = cw.evaluate(linear(), X, [0], "l2", passes=100, surrogate=three_classes(), progress=False)
    assert evaluation.model_name == "Linear" and TRANSLATED in evaluation.to_html()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("translate", [True, False])
@pytest.mark.parametrize("recurrent", [True, False])
def test_a_cuda_module_beside_jax(translate, recurrent):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 10)
    rows = Custom(lambda self, x: self.rnn(x.flatten(2))[0][:, -1], rnn=nn.LSTM(64, 10, batch_first=True))
    module, x = (rows if recurrent else nn.Sequential(*layers)).cuda().eval(), torch.rand(64, 3, 8, 8).cuda()
    result = run(ATTACK, cw.models.from_torch(module, translate=translate), x)
    assert result.success.all() and (result.record.framework == TRANSLATED) == translate
    assert np.all(module(torch.tensor(result.x).cuda()).argmax(1).cpu().numpy() != result.label)
