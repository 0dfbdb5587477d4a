"""The cost of a whole evaluation, with its checks and its report."""

from unittest import mock

import cw_jax as cw
from cw_jax.evaluation.evaluate import CURVE_STEPS
from cw_jax.evaluation.study import Study
from experiments.benchmark.measure import timed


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


SUITES = {"evaluate": evaluate}
