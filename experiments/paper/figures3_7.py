"""Figures 3 to 7: each digit turned into every other, and digits made from an all-black and an all-white image."""

import numpy as np

import cw_jax as cw
from cw_jax.evaluation.ablation import summarise
from cw_jax.norms import NAMES
from experiments.paper.common import Experiment, panels


def main(argv=None):
    run, rows = Experiment(__file__, __doc__, argv), []
    x, labels = cw.zoo.digits()
    digits = x[[np.argmax(labels == digit) for digit in range(run.sized(1, 10, 10))]]
    sources = np.concatenate([digits, np.zeros_like(x[:1]), np.ones_like(x[:1])])
    classes = run.sized(2, 10, 10)
    kinds = np.repeat(["digits"] * len(digits) + ["black", "white"], classes)
    x, targets = np.repeat(sources, classes, 0), np.tile(np.arange(classes), len(sources))
    norms = ["l0"] if run.quick else ["l2", "l0", "linf"]
    figure, grid = panels(len(norms))
    for axes, norm in zip(grid, norms, strict=True):
        attack, folder = run.paper_attack(norm), run.checkpoint(norm)
        result = cw.run(attack, cw.zoo.load("mnist"), x, targets=targets, levels=256, checkpoint=folder)
        sheet = result.x.reshape(len(sources), classes, 28, 28).transpose(0, 2, 1, 3).reshape(-1, 28 * classes)
        axes.imshow(sheet, cmap="gray", vmin=0, vmax=1, extent=(-0.5, classes - 0.5, len(sources) - 0.5, -0.5))
        axes.set(title=NAMES[norm], xlabel="target", xticks=range(classes))
        axes.set_yticks(range(len(sources)), [*range(len(digits)), "black", "white"])
        for kind in dict.fromkeys(kinds):
            rows.append({"attack": norm, "source": kind, **summarise(result, (kinds == kind) & (result.distance > 0))})
    run.report(rows)
    figure.set_figheight(5.2)
    run.save(figure)


if __name__ == "__main__":
    main()
