"""The paper's attacks and baselines against their public implementations. Each suite yields the rows of a table."""

import dataclasses
import io

import numpy as np
import pandas as pd
import torch
from PIL import Image

import cw_jax as cw
from experiments.benchmark import peers
from experiments.benchmark.measure import ours, pytorch_pass, theirs


def compare(subject, name, attack, rivals, targets=None):
    mine = ours(attack, subject, targets)
    yield {"model": subject.name, "inputs": len(subject.x), "attack": name, **mine.cells()}
    for rival, peer in rivals.items():
        other = theirs(peer, attack.norm, subject, targets)
        both = np.isfinite(other.distance) & np.isfinite(mine.distance)
        yield {
            "model": subject.name,
            "inputs": len(subject.x),
            "attack": rival,
            **other.cells(),
            "our distance / theirs": mine.distance[both].sum() / other.distance[both].sum() if both.any() else np.nan,
            "their time / ours": other.seconds / mine.seconds,
        }


def l2(bench):
    for subject in bench.subjects(mnist_smallcnn_regular=32, cifar_resnet20=16):
        yield from compare(subject, "l2", cw.attacks.l2(), peers.CW_L2)


def pass_time(bench):
    """The best of several rounds, in which the three take turns so that a busy spell costs them alike."""
    layouts = {"PyTorch": torch.contiguous_format, "channels_last": torch.channels_last}

    def one_round(subject):
        mine = ours(cw.attacks.l2(), subject)
        bare = (pytorch_pass(subject.torch, subject.x, layout) for layout in layouts.values())
        return mine.seconds / mine.passes / len(subject.x), *bare

    for subject in bench.subjects(mnist_smallcnn_regular=32, cifar_resnet20=16):
        seconds, *bare = np.min([one_round(subject) for _ in range(3)], 0)
        row = {"model": subject.name, "cw.run µs": 1e6 * seconds}
        for name, least in zip(layouts, bare, strict=True):
            row |= {f"{name} µs": 1e6 * least, f"ours / {name}": seconds / least}
        yield row


def reference(bench):
    """The targeted cases that the authors' TensorFlow attack was run on."""
    for name in ("mnist_cw_keras",) if bench.models else ():
        cases, subject = pd.read_csv(bench.models / name / "reference_l2.csv"), bench.load(name)
        subject = dataclasses.replace(subject, x=subject.x[cases.test_index], labels=subject.labels[cases.test_index])
        mine = ours(cw.attacks.l2(), subject, cases.target.to_numpy())
        yield {"model": name, "cases": len(cases), **mine.cells(), "reference": cases.l2.mean()}


def linf(bench):
    for subject in bench.subjects(mnist_smallcnn_regular=16):
        yield from compare(subject, "linf", cw.attacks.linf(), {"adv-lib": peers.CW_LINF})


def l0(bench):
    for subject in bench.subjects(mnist_smallcnn_regular=16, mnist_wk17a=32):
        yield from compare(subject, "l0", cw.attacks.l0(), {"ART": peers.CW_L0})
        for ranking in ("authors", "paper"):
            yield from compare(subject, f"l0, ranking {ranking}", cw.attacks.l0(ranking=ranking), {})


def png(bench):
    """All nine targets, judged again after a round trip through PNG files."""
    for subject in bench.subjects(mnist=8, mnist_cw_keras_distilled100=8):
        for attack in (cw.attacks.l2(), cw.attacks.linf(), cw.attacks.l0()):
            cases = cw.target_cases(attack, subject.flax, subject.x, subject.labels, levels=256, progress=False)
            reread = np.stack([_through_png(image) for image in np.concatenate(cases.every.x)])
            yield {
                "model": subject.name,
                "attack": attack.norm,
                "cases": len(reread),
                "success": f"{cases.every.success.mean():.0%}",
                "after PNG": f"{np.mean(subject.predictions(reread) == cases.every.label.ravel()):.0%}",
                **{case: getattr(cases, case).distance.mean() for case in ("best", "average", "worst")},
            }


def discretization(bench):
    for subject in bench.subjects(mnist=32):
        real, rounded = (ours(cw.attacks.l2(), subject, levels=levels).distance.mean() for levels in (None, 256))
        yield {"model": subject.name, "real L2": real, "256 levels": rounded, "cost": f"{rounded / real - 1:.2%}"}


def baselines(bench):
    for subject in bench.subjects(mnist_smallcnn_regular=48):
        yield from compare(subject, "fgs", cw.baselines.fgs(), peers.FGS)
        yield from compare(subject, "igs", cw.baselines.igs(), peers.IGS)
        yield from compare(subject, "deepfool", cw.baselines.deepfool(), {"Foolbox": peers.DEEPFOOL})
        targets = (subject.labels + np.arange(len(subject.x)) % 9 + 1) % 10
        yield from compare(subject, "jsma-f", cw.baselines.jsma(probabilities=True), {"ART": peers.JSMA_F}, targets)
        yield from compare(subject, "jsma-z", cw.baselines.jsma(), {}, targets)
        yield from compare(subject, "lbfgs", cw.baselines.lbfgs(), {})


def _through_png(image):
    file = io.BytesIO()
    Image.fromarray(np.uint8(np.round(255 * image[..., 0]))).save(file, "png")
    return np.asarray(Image.open(file))[..., None] / np.float32(255)


SUITES = {suite.__name__: suite for suite in (l2, pass_time, reference, linf, l0, png, discretization, baselines)}
