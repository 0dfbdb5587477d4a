"""`cw.attacks.within` against AutoAttack, and on inputs that an exact solver fools and gradient attacks do not."""

import dataclasses
import itertools

import jax
import numpy as np

import cw_jax as cw
from cw_jax.evaluation.budgets import as_text
from experiments.benchmark import peers, subjects
from experiments.benchmark.measure import ours, theirs

FIRST_INPUT = 5000  # Tuning used earlier ones.
# The model, norm, budget and number of inputs.
CELLS = [
    ("mnist_cnn_a_adv", "linf", 0.3, 500),
    ("cifar_cnn_a_adv", "linf", 2 / 255, 500),
    ("mnist_smallcnn_trades", "linf", 0.3, 100),
    ("cifar_resnet20_at", "linf", 8 / 255, 100),
    ("mnist_cnn_a_adv", "l2", 1.5, 500),
    ("cifar_cnn_a_adv", "l2", 0.5, 500),
]
# Test inputs of mnist_cnn_a_adv at L∞ 0.3, listed by Zhang et al. (2022).
HARD = [3343, 9711, 1729, 9697, 7071, 2113, 4311, 8374, 4868, 4547]
HARD += [8049, 8258, 3468, 2318, 8702, 2769, 273, 8578, 7799, 2745]


def autoattack(bench):
    for name, norm, budget, count in CELLS if bench.models else [("mnist", "linf", 0.1, 50)]:
        if norm not in bench.norms or bench.only and name not in bench.only:
            continue
        rows = FIRST_INPUT * bool(bench.models) + np.arange(max(1, round(count * bench.scale)))
        subject = with_test_set(bench, name).take(rows)
        run, peer = (
            ours(cw.attacks.within(norm, budget), subject),
            theirs(peers.autoattack(norm, budget), norm, subject),
        )
        robust, peer_robust = np.isinf(run.distance), np.isinf(peer.distance)
        np.savez(bench.out / f"autoattack-{name}-{norm}.npz", rows=rows, ours=robust, theirs=peer_robust)
        yield {
            "model": name,
            "budget": f"{norm} {as_text(budget)}",
            "inputs": len(rows),
            "robust: ours": robust.sum(),
            "theirs": peer_robust.sum(),
            "only they fool": np.sum(robust & ~peer_robust),
            "our passes": run.passes,
            "their passes / ours": peer.passes / run.passes,
            "our seconds": run.seconds,
            "their time / ours": peer.seconds / run.seconds,
            "compile": run.compile_seconds,
        }


def hard_inputs(bench):
    for passes, key in itertools.product((2000, 20_000), range(5)) if bench.models else ():
        subject = with_test_set(bench, "mnist_cnn_a_adv").take(HARD)
        run = ours(cw.attacks.within("linf", 0.3, passes=passes), subject, key=jax.random.key(key))
        yield {"passes": str(passes), "key": key, "fooled": np.isfinite(run.distance).sum(), "spent": round(run.passes)}


def with_test_set(bench, name):
    """The bundled digits are only the first thousand."""
    subject = bench.load(name)
    if not bench.models or "mnist" not in name:
        return subject
    x, labels = subjects.test_set(bench.data, "mnist")
    return dataclasses.replace(subject, x=x.reshape(-1, 28, 28, 1), labels=labels)


SUITES = {"autoattack": autoattack, "hard_inputs": hard_inputs}
