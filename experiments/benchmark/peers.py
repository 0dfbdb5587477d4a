"""Other libraries' attacks, each as `peer(model, x, labels, targeted) -> adversarial x` on NCHW tensors.

Settings are each library's defaults, except where its authors' experiments use stronger ones.
"""

import functools
import sys
from unittest import mock

import foolbox
import numpy as np
import torch

sys.modules["visdom"] = mock.MagicMock()  # adv-lib imports it for a live plot, which is not used here.
from adv_lib import attacks as adv_lib  # noqa: E402
from adv_lib.attacks import segmentation  # noqa: E402


def from_adv_lib(attack, **settings):
    return lambda model, x, labels, targeted=False: attack(model, x, labels, targeted=targeted, **settings)


def alma_prox(counted, share):
    def peer(model, x, labels, targeted, **changes):
        return segmentation.alma_prox(model, x, labels, counted, targeted, adv_threshold=share, **changes)

    return peer


def from_foolbox(attack):
    def peer(model, x, labels, targeted=False):
        criterion = foolbox.TargetedMisclassification if targeted else foolbox.Misclassification
        return attack(foolbox.PyTorchModel(model, (0, 1), device=x.device), x, criterion(labels), epsilons=None)[1]

    return peer


class Cast(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def forward(self, logits):
        return logits.to(self.dtype)


def scanning(attack_at, dtype):
    """Foolbox's fixed-radius attacks at radii 1/256, 2/256, ..., each input leaving at its first success."""

    def peer(model, x, labels, targeted=False):
        net = torch.nn.Sequential(model, Cast(dtype)).eval()
        wrapped = foolbox.PyTorchModel(net, (0, 1), device=x.device)
        result, rows = x.clone(), torch.arange(len(x), device=x.device)
        for level in range(1, 257):
            _, candidates, fooled = attack_at(level)(wrapped, x[rows], labels[rows], epsilons=level / 256)
            result[rows[fooled]], rows = candidates[fooled], rows[~fooled]
            if len(rows) == 0:
                break
        return result

    return peer


def from_art(name, softmax=False, **settings):
    def peer(model, x, labels, targeted=False):
        from art.attacks import evasion
        from art.estimators.classification import PyTorchClassifier

        model = torch.nn.Sequential(model, torch.nn.Softmax(1)) if softmax else model
        loss = torch.nn.CrossEntropyLoss()
        wrapped = PyTorchClassifier(
            model, loss, tuple(x.shape[1:]), 10, clip_values=(0, 1), device_type="gpu" if x.is_cuda else "cpu"
        )
        attack = getattr(evasion, name)(wrapped, batch_size=len(x), verbose=False, **settings)
        one_hot = np.eye(10, dtype=np.float32)[labels.cpu()]
        return torch.tensor(attack.generate(x.cpu().numpy(), one_hot), dtype=x.dtype, device=x.device)

    return peer


CW_L2 = {
    "adv-lib": from_adv_lib(adv_lib.carlini_wagner_l2, binary_search_steps=9, max_iterations=1000),
    "Foolbox": from_foolbox(foolbox.attacks.L2CarliniWagnerAttack(binary_search_steps=9, steps=1000)),
}
CW_LINF = from_adv_lib(adv_lib.carlini_wagner_linf)
CW_L0 = from_art("CarliniL0Method")
# In float32 a confident class's probability rounds to 1, and its term drops out of the cross-entropy's gradient.
LOSS_DTYPES = {"Foolbox": torch.float32, "Foolbox, float64 loss": torch.float64}
FGS = {name: scanning(lambda level: foolbox.attacks.FGSM(), dtype) for name, dtype in LOSS_DTYPES.items()}
IGS = {
    name: scanning(
        lambda level: foolbox.attacks.LinfBasicIterativeAttack(abs_stepsize=1 / 256, steps=int(1.25 * level) + 4), dtype
    )
    for name, dtype in LOSS_DTYPES.items()
}
DEEPFOOL = from_foolbox(foolbox.attacks.L2DeepFoolAttack())
JSMA_F = from_art("SaliencyMapMethod", softmax=True, theta=1.0, gamma=1.0)


def strongest(norm, steps):
    """The attacks that lead AttackBench in this norm, by name, at about `steps` passes."""
    alma = functools.partial(from_adv_lib, adv_lib.alma, num_steps=steps, α=0.5 if steps <= 100 else 0.9)
    fmn = functools.partial(from_adv_lib, adv_lib.fmn, steps=steps)
    pdpgd = functools.partial(from_adv_lib, adv_lib.pdpgd, num_steps=steps)
    if norm == "l2":
        return {
            "ALMA": alma(distance="l2", init_lr_distance=0.1),
            "DDN": from_adv_lib(adv_lib.ddn, steps=steps, levels=None),
            "FMN": fmn(norm=2),
            "PDGD": from_adv_lib(adv_lib.pdgd, num_steps=steps),
        }
    if norm == "linf":
        return {"APGD": _apgd(steps), "FMN": fmn(norm=np.inf, α_init=10), "PDPGD": pdpgd(norm=np.inf)}
    if norm == "l1":
        return {"ALMA": alma(distance="l1", init_lr_distance=0.5), "FMN": fmn(norm=1), "PDPGD": pdpgd(norm=1)}
    return {"FMN": fmn(norm=0), "σ-zero": from_adv_lib(adv_lib.sigma_zero, num_steps=steps)}


def autoattack(norm, budget):
    """The standard version: APGD on the cross-entropy, targeted APGD and FAB, and Square."""

    def peer(model, x, labels, targeted=False):
        from pyautoattack import AutoAttack

        attack = AutoAttack(model, norm={"linf": "Linf", "l2": "L2"}[norm], eps=budget, seed=0, device=x.device)
        return attack.run_standard_evaluation(x, labels)[0]

    return peer


def _apgd(steps):
    """Targeted APGD inside a bisection of the radius, with fewer targets and rounds on small budgets."""
    rounds, targets = (12, 9) if steps >= 1000 else (10, 3) if steps >= 300 else (8, 1)
    settings = {"binary_search_steps": rounds, "num_targets": targets, "n_iter": round(steps / rounds / targets) + 1}
    return from_adv_lib(adv_lib.auto_pgd.minimal_apgd, norm=np.inf, max_eps=0.5, targeted_version=True, **settings)
