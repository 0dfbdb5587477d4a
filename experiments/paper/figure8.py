"""Figure 8: L2 distance against the temperature of distillation, with random targets on MNIST."""

import numpy as np

import cw_jax as cw
from cw_jax.evaluation.ablation import summarise
from experiments.paper.common import Experiment, panels, random_targets

# Read from the paper's plot.
PAPER = {
    1: 1.91, 5: 2.39, 10: 2.55, 15: 2.29, 20: 2.58, 25: 2.60, 30: 2.65, 35: 2.66, 40: 2.67, 45: 2.19, 50: 2.51,
    55: 2.47, 60: 2.54, 65: 1.77, 70: 2.69, 75: 2.30, 80: 2.74, 85: 2.66, 90: 1.89, 95: 2.30, 100: 2.38,
}  # fmt: skip


def main(argv=None):
    run, rows = Experiment(__file__, __doc__, argv), []
    x, labels = cw.zoo.digits(run.sized(2, 100, 1000))
    for temperature in run.sized([1, 100], [1, 10, 40, 100], PAPER):
        net, targets = run.nets.load(f"mnist-T{temperature}"), random_targets(labels)
        result = cw.run(cw.attacks.l2(), net, x, targets=targets, checkpoint=run.checkpoint(str(temperature)))
        older = cw.run(cw.baselines.jsma(probabilities=True, budget=1 / 7), net, x, targets=targets)
        rows.append(
            {
                "temperature": temperature,
                "accuracy": cw.zoo.accuracy(net, *cw.zoo.digits()),
                **summarise(result),
                "paper": PAPER[temperature],
                "JSMA-F's success": np.mean(older.success),
            }
        )
    table, (figure, (axes,)) = run.report(rows), panels(1)
    axes.errorbar(table["temperature"], table["distance"], table["error"], marker="o", label="ours")
    axes.plot(PAPER.keys(), PAPER.values(), "k:", label="paper")
    axes.set(xlabel="temperature", ylabel="mean L2", ylim=(0, None))
    axes.legend()
    run.save(figure)


if __name__ == "__main__":
    main()
