"""What a pass of `minimal` costs on a PyTorch module, against PyTorch's own logits and gradient."""

import numpy as np
import torch

import cw_jax as cw
from experiments.benchmark.measure import DEVICE, OPTIONS, ours, pytorch_pass, timed

ATTACK, SHORTER = (cw.attacks.minimal("l2", passes=passes) for passes in (100, 50))
LARGE = ("resnet50", "mobilenet_v3_large", "convnext_tiny", "vit_b_16")
MORE_ON_A_GPU = 1 if DEVICE == "cpu" else 8


def from_torch(bench):
    for subject in bench.subjects(mnist_smallcnn_regular=192, cifar_resnet20_at=128 * MORE_ON_A_GPU):
        row, result = _row(ATTACK, subject.name, subject.torch, subject.x)
        yield row | {"distance / in JAX": np.mean(result.distance / ours(ATTACK, subject).distance)}
    for name in filter(lambda name: not bench.only or name in bench.only, LARGE):
        count = max(1, round(8 * MORE_ON_A_GPU * bench.scale))
        images = np.random.default_rng(0).random((count, 224, 224, 3), np.float32)
        yield _row(SHORTER, name, with_random_weights(name), images)[0]


def with_random_weights(name):
    import torchvision

    torch.manual_seed(0)
    module = torchvision.models.get_model(name).requires_grad_(False)
    for weight in module.parameters():
        if weight.ndim == 2 and not weight.any():  # ViT's last layer.
            weight.normal_(0, 0.02)
    # Without real statistics, the activations would vanish or explode.
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    module.train()(torch.rand(2, 3, 224, 224))
    return module.eval()


def _row(attack, name, module, images):
    module, x = module.to(DEVICE), images.transpose(0, 3, 1, 2)
    own = module(torch.tensor(x, device=DEVICE)).argmax(1)
    # With every goal met, a call only translates and compiles.
    _, first = timed(lambda: cw.run(attack, module, x, own == 0, **OPTIONS))
    result, seconds = timed(lambda: cw.run(attack, module, x, own, **OPTIONS))
    assert "translated" in result.record.framework and result.success.all(), result
    bare, rearranged = (pytorch_pass(module, images, form) for form in (torch.contiguous_format, torch.channels_last))
    each = seconds / result.passes.sum()
    row = {"model": name, "inputs": len(x), "ms a pass": 1000 * each, "over PyTorch's": each / bare}
    return row | {"over its channels_last": each / rearranged, "first call adds, s": first}, result


SUITES = {"from_torch": from_torch}
