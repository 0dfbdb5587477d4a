"""Table III: seven objectives and three ways to keep the box, on MNIST."""

import numpy as np

import cw_jax as cw
from cw_jax.evaluation.cases import CASES
from experiments.paper.common import Experiment

CONSTRAINTS = ("tanh", "clipped", "projected")
# For each case in turn, the three constraints.
PAPER = {
    "f1": (2.46, 2.93, 2.31, 4.35, 5.21, 4.11, 7.76, 9.48, 7.37),
    "f2": (4.55, 3.97, 3.49, 3.22, 8.99, 15.06, 2.93, 10.22, 18.90),
    "f3": (4.54, 4.07, 3.76, 3.47, 9.55, 15.84, 3.09, 11.91, 24.01),
    "f4": (5.01, 6.52, 7.53, 4.03, 7.49, 7.60, 3.55, 4.25, 4.10),
    "f5": (1.97, 2.20, 1.94, 3.58, 4.20, 3.47, 6.42, 7.86, 6.12),
    "f6": (1.94, 2.18, 1.95, 3.47, 4.11, 3.41, 6.03, 7.50, 5.89),
    "f7": (1.96, 2.21, 1.94, 3.53, 4.14, 3.43, 6.20, 7.57, 5.94),
}
PAPER_SUCCESS = {
    "f2": (0.80, 0.83, 0.83, 0.44, 0.63, 0.74, 0.18, 0.40, 0.53),
    "f3": (0.77, 0.81, 0.82, 0.44, 0.63, 0.74, 0.17, 0.41, 0.59),
    "f4": (0.86, 1.00, 1.00, 0.55, 0.71, 0.71, 0.24, 0.35, 0.35),
}


def main(argv=None):
    run = Experiment(__file__, __doc__, argv)
    grid = cw.ablate(
        cw.zoo.load("mnist"),
        *cw.zoo.digits(run.sized(1, 12, 1000)),
        objective=[getattr(cw.objectives, name) for name in (("f4", "f6") if run.quick else PAPER)],
        constraint=[getattr(cw.constraints, name) for name in CONSTRAINTS[: run.sized(1, 3, 3)]],
        # The objectives built on probabilities need c to range over many orders of magnitude.
        search=cw.search.bisection(run.sized(6, 10, 20), factor=10.0),
        steps=run.sized(30, 100, 10_000),
        cases=True,
        checkpoint=run.checkpoint(),
    )
    grid.to_csv(run.out / "table3-inputs.csv")
    rows = []
    for row in grid.summary:
        found = grid.table.where(success=True, **{name: row[name] for name in ("objective", "constraint", "case")})
        column = 3 * CASES.index(row["case"]) + CONSTRAINTS.index(row["constraint"])
        paper = PAPER[row["objective"]][column], PAPER_SUCCESS.get(row["objective"], [1] * 9)[column]
        squared = np.mean(found["distance"] ** 2) if found else np.nan
        rows.append(row | {"squared": squared, "paper": paper[0], "paper's success": paper[1]})
    run.report(rows)


if __name__ == "__main__":
    main()
