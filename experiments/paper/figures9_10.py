"""Figures 9 and 10: transfer against κ, from a net trained on half of MNIST to nets trained on the other half."""

import cw_jax as cw
from experiments.paper.common import Experiment, panels

CONFIDENCES = (0, 5, 11, 15, 21, 25, 31, 39)
# Read from the paper's plots.
PAPER = {
    "plain": {
        "untargeted": (0.03, 0.26, 0.54, 0.72, 0.95, 0.98, 1.00, 1.00),
        "targeted": (0.03, 0.22, 0.48, 0.66, 0.88, 0.95, 0.93, 0.94),
    },
    "distilled": {
        "untargeted": (0.00, 0.03, 0.16, 0.28, 0.57, 0.65, 0.81, 0.93),
        "targeted": (0.00, 0.03, 0.16, 0.26, 0.55, 0.63, 0.76, 0.90),
    },
}


def main(argv=None):
    run = Experiment(__file__, __doc__, argv)
    receivers = {"plain": "mnist-second-half", "distilled": "mnist-second-half-distilled"}
    rows = cw.transfer(
        run.nets.load("mnist-first-half"),
        {name: run.nets.load(net) for name, net in receivers.items()},
        *cw.zoo.digits(run.sized(2, 100, 1000)),
        confidences=CONFIDENCES,
        attack=cw.attacks.l2(steps=run.sized(50, 100, 1000)),
        checkpoint=run.checkpoint(),
    )
    table = run.report(
        row
        | {
            f"paper's {goal}": rates[CONFIDENCES.index(row["confidence"])]
            for goal, rates in PAPER[row["receiver"]].items()
        }
        for row in rows
    )
    figure, pair = panels(2)
    for axes, receiver in zip(pair, PAPER, strict=True):
        for colour, (goal, rates) in zip(("C0", "C1"), PAPER[receiver].items(), strict=True):
            axes.plot(CONFIDENCES, table.where(receiver=receiver)[goal], "o-", color=colour, label=goal)
            axes.plot(CONFIDENCES, rates, ":", color=colour, label=f"{goal}, paper")
        axes.set(title=f"to a {receiver} net", xlabel="κ", ylabel="success", ylim=(0, 1.03))
    pair[0].legend()
    run.save(figure)


if __name__ == "__main__":
    main()
