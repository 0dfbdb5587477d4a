"""`cw.attacks.minimal` against the strongest public attacks, and against proven minima."""

import dataclasses

import pandas as pd
from matplotlib.figure import Figure

import cw_jax as cw
from cw_jax.norms import NAMES
from experiments.benchmark import peers
from experiments.benchmark.measure import ours, score, theirs

INPUTS = {
    "mnist_smallcnn_regular": 48,
    "cifar_resnet20": 24,
    "mnist_smallcnn_ddn": 40,
    "mnist_smallcnn_trades": 40,
    "mnist_wk17a": 40,
}
PEER_STEPS = (100, 1000)


def minimal(bench):
    rows = []
    for subject in bench.subjects(**INPUTS):
        for norm in bench.norms:
            runs = {
                (name, steps): theirs(peer, norm, subject)
                for steps in PEER_STEPS
                for name, peer in peers.strongest(norm, steps).items()
            }
            rivals = list(runs.values())
            runs |= {
                ("cw_jax", passes): ours(cw.attacks.minimal(norm, passes=passes), subject) for passes in bench.budgets
            }
            for (name, budget), run in runs.items():
                rows.append({"model": subject.name, "norm": norm, "attack": name, "budget": budget})
                rows[-1] |= {"score": score(run, rivals), **run.cells()}
                yield rows[-1]
    plot(pd.DataFrame(rows)).savefig(bench.out / "minimal.png", dpi=80)


def exact(bench):
    """The inputs of Wong and Kolter's net whose L∞ minima MIPVerify proved."""
    for name in ("mnist_wk17a",) if bench.models else ():
        proven, subject = (
            pd.read_csv(bench.models / name / "exact_linf.csv").query("status == 'exact'"),
            bench.load(name),
        )
        subject = dataclasses.replace(subject, x=subject.x[proven.test_index], labels=subject.labels[proven.test_index])
        runs = {name: theirs(peer, "linf", subject) for name, peer in peers.strongest("linf", 1000).items()}
        for attack, run in ({"cw_jax": ours(cw.attacks.minimal("linf"), subject)} | runs).items():
            excess = run.distance / proven.linf_lower.to_numpy() - 1
            yield {"attack": attack, "mean excess": f"{excess.mean():.2%}", "least": f"{excess.min():.3%}"}


def plot(table):
    """Score against passes and against seconds: a row for each model, two columns for each norm."""
    models, attacks = table.model.unique(), sorted(table.attack.unique())
    figure = Figure(figsize=(20, 2.3 * len(models) + 0.6), layout="constrained")
    grid, lines = figure.subplots(len(models), 2 * len(NAMES), squeeze=False), {}
    for model, row in zip(models, grid, strict=True):
        row[0].set_ylabel(f"{model}\nscore")
        for column, axes in enumerate(row):
            norm, cost = list(NAMES)[column // 2], ("passes", "seconds")[column % 2]
            for attack, runs in table[(table.model == model) & (table.norm == norm)].groupby("attack"):
                style = {"color": "black", "lw": 2.5} if attack == "cw_jax" else {"color": f"C{attacks.index(attack)}"}
                (lines[attack],) = axes.semilogx(runs[cost], runs.score, "o-", **style)
            axes.axhline(1, color="grey", lw=0.8, ls=":")
            axes.set(xlabel=cost, title=NAMES[norm])
            axes.tick_params(which="minor", labelbottom=False)
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines))
    return figure


SUITES = {"minimal": minimal, "exact": exact}
