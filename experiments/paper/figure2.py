"""Figure 2: success and distance against a fixed c, with random targets on MNIST."""

import numpy as np

import cw_jax as cw
from experiments.paper.common import Experiment, panels, random_targets

# Success and distance, read from the paper's plot.
PAPER = {
    0.03: (0, np.nan), 0.1: (0.02, 0.86), 0.2: (0.32, 2.94), 0.3: (0.54, 3.26), 0.5: (0.77, 4.00), 1: (0.94, 4.63),
    2: (1, 5.31), 5: (1, 6.28), 10: (1, 7.35), 30: (1, 9.04), 89: (1, 10.86),
}  # fmt: skip


def main(argv=None):
    run = Experiment(__file__, __doc__, argv)
    x, labels = cw.zoo.digits(run.sized(2, 90, 1000))
    sweep = cw.ablate(
        cw.zoo.load("mnist"),
        x,
        targets=random_targets(labels),
        search={c: cw.search.fixed(float(c)) for c in PAPER},
        constraint=cw.constraints.tanh,
        steps=run.sized(100, 300, 10_000),
        checkpoint=run.checkpoint(),
    )
    rows = []
    for row, (c, (success, distance)) in zip(sweep.summary, PAPER.items(), strict=True):
        found = sweep.table.where(search=c, success=True)
        ours = {name: row[name] for name in ("inputs", "success", "distance", "error")}
        squared = np.mean(found["distance"] ** 2) if found else np.nan
        rows.append({"c": c, **ours, "squared": squared, "paper's success": success, "paper's distance": distance})
    table = run.report(rows)
    figure, pair = panels(2)
    for axes, ours, theirs in zip(pair, (["success"], ["distance", "squared"]), ("success", "distance"), strict=True):
        for column in ours:
            axes.semilogx(table["c"], table[column], "o-", label=column)
        axes.semilogx(table["c"], table[f"paper's {theirs}"], "k:", label="paper")
        axes.set(xlabel="c")
        axes.legend()
    run.save(figure)


if __name__ == "__main__":
    main()
