"""Table VI: distillation at T = 100 stops the baselines, and none of the paper's attacks."""

import cw_jax as cw
from cw_jax.evaluation.ablation import summarise
from experiments.paper.common import Experiment, random_targets

# Best, average and worst case. The 0.002, half of one level, is probably a misprint.
PAPER = {
    "mnist-distilled": {"l0": (10, 19, 36), "l2": (1.7, 2.2, 2.9), "linf": (0.14, 0.18, 0.25)},
    "cifar10-distilled": {"l0": (7.4, 15, 29), "l2": (0.36, 0.60, 0.92), "linf": (0.002, 0.023, 0.038)},
}
# As in the paper, these differentiate the softmax, except for JSMA-Z.
BASELINES = {
    "fgs": cw.baselines.fgs(probabilities=True),
    "igs": cw.baselines.igs(probabilities=True),
    "lbfgs": cw.baselines.lbfgs(probabilities=True),
    "deepfool": cw.baselines.deepfool(probabilities=True),
    "jsma-f": cw.baselines.jsma(probabilities=True),
    "jsma-z": cw.baselines.jsma(),
}


def main(argv=None):
    run, rows = Experiment(__file__, __doc__, argv), []
    for net, count in zip(PAPER, run.sized([1], [25, 8], [1000, 1000]), strict=False):
        for norm in ["l0"] if run.quick else PAPER[net]:
            cases = run.cases(norm, run.paper_attack(norm), net, count)
            rows += [row | {"paper": value} for row, value in zip(cases, PAPER[net][norm], strict=True)]
        model, (x, labels) = run.nets.load(net), run.nets.test_set(net, 3 * count)
        correct = cw.zoo.logits(model, x).argmax(1) == labels
        for name in ["fgs"] if run.quick else BASELINES:
            goal = {"labels": labels[correct]} if name == "deepfool" else {"targets": random_targets(labels[correct])}
            result = cw.run(
                BASELINES[name], model, x[correct], levels=256, checkpoint=run.checkpoint(net, name), **goal
            )
            rows.append(
                {"net": net, "attack": name, "case": "average" if result.targeted else "best", **summarise(result)}
            )
    run.report(rows)


if __name__ == "__main__":
    main()
