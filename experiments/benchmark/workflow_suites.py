"""The costs of whole workflows: evaluating a model, and attacking through PyTorch."""

from unittest import mock

import numpy as np
import torch

import cw_jax as cw
from cw_jax.evaluation.evaluate import CURVE_STEPS
from cw_jax.evaluation.study import Study
from experiments.benchmark import peers
from experiments.benchmark.measure import DEVICE, pytorch_pass, theirs, timed


def evaluate(bench):
    """`cw.evaluate` and its report from a cold start, and how much of that is the attacks on all inputs."""
    model, (x, labels), attacking = cw.zoo.load("mnist"), cw.zoo.digits(round(1000 * bench.scale)), []

    def attack(study, attack, *rows, original=Study.attack, **changes):
        result, seconds = timed(lambda: original(study, attack, *rows, **changes))
        attacking.append(0 if rows else seconds)
        return result

    with mock.patch.object(Study, "attack", attack):
        _, total = timed(
            lambda: cw.evaluate(model, x, labels, progress=False).save(bench.out / "report", overwrite=True)
        )
    yield {
        "inputs": len(x),
        "passes": CURVE_STEPS,
        "seconds": total,
        "checks and report add": f"{total / sum(attacking) - 1:.0%}",
    }


def from_torch(bench):
    for subject in bench.subjects(mnist_smallcnn_regular=64):
        peer = theirs(peers.strongest("l2", 1000)["ALMA"], "l2", subject)
        wrapped, x = cw.models.from_torch(subject.torch.to(DEVICE)), subject.x.transpose(0, 3, 1, 2)
        attack = cw.attacks.minimal("l2", passes=100)
        for _ in range(2):
            result, seconds = timed(lambda: cw.run(attack, wrapped, x, subject.labels, progress=False))  # noqa: B023
        yield {
            "model": subject.name,
            "pass / PyTorch's": seconds / result.passes.sum() / pytorch_pass(subject, torch.contiguous_format),
            "distance / ALMA's": np.mean(result.distance / peer.distance),
            "ALMA's time / ours": peer.seconds / seconds,
        }


SUITES = {suite.__name__: suite for suite in (evaluate, from_torch)}
