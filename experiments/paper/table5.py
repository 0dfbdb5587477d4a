"""Table V: Inception v3 on ImageNet photos, untargeted and toward a random and the least likely class."""

import jax
import numpy as np

import cw_jax as cw
from cw_jax.evaluation.ablation import summarise
from experiments.paper.common import Experiment, random_targets

PAPER = {"l0": (48, 410, 5200), "l2": (0.32, 0.96, 2.22), "linf": (0.004, 0.006, 0.01)}
FULL = {"l0": cw.attacks.l0(), "l2": cw.attacks.l2(), "linf": cw.attacks.linf()}
SHORT = {
    "l0": cw.attacks.l0(search=cw.search.bisection(7, factor=4.0), steps=25, share=0.3),
    "l2": cw.attacks.l2(search=cw.search.bisection(4), steps=35),
    "linf": cw.attacks.linf(search=cw.search.bisection(4, factor=4.0), steps=40, shrink=0.7),
}


def add_arguments(parser):
    parser.add_argument("--photos", help="a folder with a subfolder of photos for each class index, such as 243/")
    parser.add_argument("--attacks", nargs="+", help='only these, such as l2 or "minimal l0"')


def main(argv=None):
    run, rows = Experiment(__file__, __doc__, argv, add_arguments), []
    if run.quick:
        model, (x, labels) = cw.zoo.load("mnist"), cw.zoo.digits(1)
    else:
        if run.arguments.photos is None:
            raise SystemExit("This size needs --photos.")
        photos = cw.load_data(run.arguments.photos, size=299, count=run.sized(0, 20, 1400))
        model, x, labels = cw.zoo.inception_v3(), photos.x / np.float32(255), photos.labels
    apply = jax.jit(lambda model, image: model(image[None])[0])
    logits = np.stack([apply(model, image) for image in x])
    correct = np.flatnonzero(logits.argmax(1) == labels)
    print(f"The model is right on {len(correct)} of {len(x)} images.")
    x, labels, logits = (array[correct[: run.sized(1, 2, 1000)]] for array in (x, labels, logits))

    goals = {
        "untargeted": {"labels": labels},
        "random target": {"targets": random_targets(labels, logits.shape[1])},
        "least likely": {"targets": logits.argmin(1)},
    }
    passes = dict.fromkeys(PAPER, 1000) if run.arguments.size == "paper" else {"l0": 300, "l2": 100, "linf": 100}
    attacks = {f"minimal {norm}": cw.attacks.minimal(norm, passes=passes[norm]) for norm in PAPER}
    attacks = run.sized({"l2": SHORT["l2"]}, attacks | SHORT, attacks | FULL)
    for name in run.arguments.attacks or attacks:
        attack = attacks[name]
        for (case, goal), paper in zip(goals.items(), PAPER[attack.norm], strict=True):
            result = cw.run(attack, model, x, levels=256, checkpoint=run.checkpoint(name, case), **goal)
            rows.append({"attack": name, "case": case, **summarise(result), "paper": paper})
    run.report(rows)


if __name__ == "__main__":
    main()
