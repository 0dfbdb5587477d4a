"""Table IV: the three attacks, the baselines and `minimal`, on MNIST and CIFAR-10, on 256 levels."""

import cw_jax as cw
from cw_jax.evaluation.ablation import summarise
from experiments.paper.common import Experiment

ATTACKS = {
    "l0": cw.attacks.l0(),
    "minimal l0": cw.attacks.minimal("l0", passes=300),
    "jsma-z": cw.baselines.jsma(),
    "jsma-f": cw.baselines.jsma(probabilities=True),
    "l2": cw.attacks.l2(),
    "minimal l2": cw.attacks.minimal("l2", passes=100),
    "lbfgs": cw.baselines.lbfgs(),
    "linf": cw.attacks.linf(),
    "minimal linf": cw.attacks.minimal("linf", passes=100),
    "fgs": cw.baselines.fgs(),
    "igs": cw.baselines.igs(),
}
QUICK = ("minimal l2", "fgs")
# Best, average and worst case.
PAPER = {
    "mnist": {
        "l0": (8.5, 16, 33), "jsma-z": (20, 56, 180), "jsma-f": (17, 45, 100), "l2": (1.36, 1.76, 2.60),
        "deepfool": (2.11,), "linf": (0.13, 0.16, 0.23), "fgs": (0.22, 0.26, None), "igs": (0.14, 0.19, 0.26),
    },
    "cifar10": {
        "l0": (5.9, 13, 24), "jsma-z": (20, 58, 150), "jsma-f": (25, 110, 240), "l2": (0.17, 0.33, 0.51),
        "deepfool": (0.85,), "linf": (0.0092, 0.013, 0.019), "fgs": (0.015, 0.029, 0.34), "igs": (0.0078, 0.014, 0.023),
    },
}  # fmt: skip


def main(argv=None):
    run, rows = Experiment(__file__, __doc__, argv), []
    for net, count in run.sized({"mnist": 1}, {"mnist": 50, "cifar10": 15}, {"mnist": 1000, "cifar10": 1000}).items():
        for name in QUICK if run.quick else ATTACKS:
            cases, paper = run.cases(name, ATTACKS[name], net, count), PAPER[net].get(name, [None] * 3)
            rows += [row | {"paper": value} for row, value in zip(cases, paper, strict=True)]
        # DeepFool has no target, so the paper lists it as a best case.
        result = cw.run(cw.baselines.deepfool(), run.nets.load(net), *run.nets.test_set(net, count), levels=256)
        paper = PAPER[net]["deepfool"][0]
        rows.append({"net": net, "attack": "deepfool", "case": "best", **summarise(result), "paper": paper})
    run.report(rows)


if __name__ == "__main__":
    main()
