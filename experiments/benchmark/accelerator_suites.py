"""What matters on a GPU: the time to reach the best peer's distances, and searching c in parallel."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import cw_jax as cw
from experiments.benchmark import peers
from experiments.benchmark.measure import compile_ahead, ours, score, theirs

# The peers that lead the `minimal` suite on these two models.
LEADERS = {"l2": ("ALMA",), "linf": ("FMN",), "l1": ("PDPGD", "FMN"), "l0": ("σ-zero",)}
SEARCHES = {
    "bisection(6)": cw.search.bisection(6),
    "parallel(8, 2)": cw.search.parallel(8, 2),
    "parallel(32, 1, factor=1.2)": cw.search.parallel(32, 1, factor=1.2),
}


def time_to_peer(bench):
    """Our time at each budget, up to the first that scores as well as the best peer at 1,000 steps."""
    for subject in bench.subjects(mnist_smallcnn_regular=256, cifar_resnet20=256):
        attacks = [cw.attacks.minimal(norm, passes=passes) for norm in bench.norms for passes in bench.budgets]
        _compile_together(attacks, subject)
        for norm in bench.norms:
            yield from _catch_up(subject, norm, bench.budgets)


def _catch_up(subject, norm, budgets):
    runs = {name: theirs(peers.strongest(norm, 1000)[name], norm, subject) for name in LEADERS[norm]}
    name = min(runs, key=lambda name: score(runs[name], runs.values()))
    for passes in budgets:
        mine = ours(cw.attacks.minimal(norm, passes=passes), subject)
        relative = score(mine, runs.values()) / score(runs[name], runs.values())
        yield {
            "model": subject.name,
            "inputs": len(subject.x),
            "norm": norm,
            "peer": name,
            "its seconds": runs[name].seconds,
            "our passes": passes,
            "our seconds": mine.seconds,
            "our score / its": relative,
            "its time / ours": runs[name].seconds / mine.seconds,
        }
        if relative <= 1:
            break


def parallel_search(bench):
    """The paper's L2 attack on one input at a time."""
    for subject in bench.subjects(mnist_smallcnn_regular=8):
        singles = [
            dataclasses.replace(subject, x=x[None], labels=label[None])
            for x, label in zip(subject.x, subject.labels, strict=True)
        ]
        attacks = {name: cw.attacks.l2(search=search) for name, search in SEARCHES.items()}
        _compile_together(attacks.values(), singles[0])
        for name, attack in attacks.items():
            runs = [ours(attack, single) for single in singles]
            yield {
                "search": name,
                "inputs": len(runs),
                "mean distance": np.mean([run.distance for run in runs]),
                "seconds for one": np.mean([run.seconds for run in runs]),
            }


def _compile_together(attacks, subject):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda attack: compile_ahead(attack, subject), attacks))


SUITES = {suite.__name__: suite for suite in (time_to_peer, parallel_search)}
