"""`cw.attacks.minimal` against the strongest public attacks, and against proven minima."""

import itertools

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import cw_jax as cw
from cw_jax.norms import NAMES
from experiments.benchmark import peers
from experiments.benchmark.measure import ours, theirs

# Untargeted and targeted.
INPUTS = {
    "mnist_smallcnn_regular": (64, 27),
    "cifar_resnet20": (32, 9),
    "mnist_smallcnn_ddn": (64, 18),
    "mnist_smallcnn_trades": (64, 18),
    "mnist_wk17a": (64, 36),
    "cifar_resnet20_at": (20, 9),
}
PEER_STEPS = 1000
UNTARGETED = -1
CASE = ["test_index", "target"]


def minimal(bench):
    rows, inputs = [], INPUTS if bench.models else {"mnist": (64, 27)}
    for name, targeted, norm in itertools.product(inputs, (False, True), bench.norms):
        if bench.only and name not in bench.only:
            continue
        found = peer_distances(bench, name, norm, targeted, max(1, round(inputs[name][targeted] * bench.scale)))
        cases, envelope = found.index.to_frame(), found.min(axis=1)
        subject, targets = bench.load(name).take(cases.test_index.to_numpy()), cases.target.to_numpy()
        scores = found.div(envelope, axis=0).clip(upper=2).fillna(2).mean()
        row = {"model": name, "targeted": targeted, "norm": norm, "inputs": len(found)}
        row |= {"best peer": scores.idxmin()[0], "its score": scores.min()}
        for passes in bench.budgets:
            run = ours(cw.attacks.minimal(norm, passes=passes), subject, targets if targeted else None)
            row[passes] = (run.distance / envelope).clip(upper=2).fillna(2).mean()
        rows.append(row)
        yield row
    if bench.budgets:
        plot(pd.DataFrame(rows), bench.budgets).savefig(bench.out / "minimal.png", dpi=80)


def peer_distances(bench, name, norm, targeted, count):
    """A row for each case and a column for each peer. Peers take hours in all, so their distances are kept."""
    kept = bench.out / "peer-distances.csv"
    for path in [*bench.recorded, *[kept] * kept.exists()]:
        table = pd.read_csv(path)
        table = table.assign(target=table.get("target", UNTARGETED), budget=table.get("budget", PEER_STEPS))
        table = table[(table.model == name) & (table.norm == norm) & ((table.target != UNTARGETED) == targeted)]
        if len(table):
            break
    else:
        table = _run_peers(bench.load(name).correct(count), norm, targeted)
        table.to_csv(kept, mode="a", header=not kept.exists(), index=False)
    found = table.pivot_table("distance", CASE, ["attack", "budget"], aggfunc="last")
    return found[found.min(axis=1) > 0].head(count)


def _run_peers(subject, norm, targeted):
    targets = (subject.labels + 1 + np.arange(len(subject.x)) % 9) % 10 if targeted else None
    cases = {"model": subject.name, "norm": norm, "test_index": subject.rows, "budget": PEER_STEPS}
    cases["target"] = targets if targeted else UNTARGETED
    return pd.concat(
        pd.DataFrame(cases | {"attack": attack, "distance": theirs(peer, norm, subject, targets).distance})
        for attack, peer in peers.strongest(norm, PEER_STEPS).items()
        if not (targeted and attack in ("APGD", "σ-zero"))  # Neither takes a target.
    )


def exact(bench):
    """The inputs of Wong and Kolter's net whose L∞ minima MIPVerify proved."""
    for name in ("mnist_wk17a",) if bench.models else ():
        proven, subject = (
            pd.read_csv(bench.models / name / "exact_linf.csv").query("status == 'exact'"),
            bench.load(name),
        )
        subject = subject.take(proven.test_index.to_numpy())
        runs = {name: theirs(peer, "linf", subject) for name, peer in peers.strongest("linf", 1000).items()}
        for attack, run in ({"cw_jax": ours(cw.attacks.minimal("linf"), subject)} | runs).items():
            excess = run.distance / proven.linf_lower.to_numpy() - 1
            yield {"attack": attack, "mean excess": f"{excess.mean():.2%}", "least": f"{excess.min():.3%}"}


def plot(table, budgets):
    """Our score over the best peer's, against passes: a column for each norm, and a line for each model."""
    figure = Figure(figsize=(13, 6), layout="constrained")
    grid, models, lines = figure.subplots(2, len(NAMES), sharex=True), list(table.model.unique()), {}
    for row in table.to_dict("records"):
        axes, ratios = grid[int(row["targeted"]), list(NAMES).index(row["norm"])], [row[passes] for passes in budgets]
        style = {"marker": "o", "color": f"C{models.index(row['model'])}"}
        (lines[row["model"]],) = axes.semilogx(budgets, np.divide(ratios, row["its score"]), **style)
        axes.axhline(1, color="grey", lw=0.8, ls=":")
        axes.set_title(f"{cw.norms.typeset(row['norm'])}{', targeted' * row['targeted']}")
        axes.set_xticks(budgets, budgets)
        axes.minorticks_off()
    figure.supxlabel("our passes")
    figure.supylabel(f"our score over the best peer's at {PEER_STEPS:,} steps")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines))
    return figure


SUITES = {"minimal": minimal, "exact": exact}
