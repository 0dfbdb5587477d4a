"""What the experiments share: their command line, their inputs, and where their output goes."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import cw_jax as cw
from cw_jax.evaluation.ablation import summarise
from cw_jax.evaluation.cases import CASES
from experiments.paper import nets

SIZES = ("quick", "small", "paper")


class Experiment:
    """`quick` only shows that the code runs, on bundled data. `small` takes minutes on two cores."""

    def __init__(self, file, description, argv=None, add_arguments=None):
        self.name = Path(file).stem
        parser = argparse.ArgumentParser(prog=f"python -m experiments.paper.{self.name}", description=description)
        parser.add_argument("--size", choices=SIZES, default="small")
        parser.add_argument("--out", type=Path, default=Path("results"), help="a run resumes from what it left here")
        nets.add_arguments(parser)
        if add_arguments:
            add_arguments(parser)
        self.arguments = parser.parse_args(argv)
        self.quick, self.out = self.arguments.size == "quick", self.arguments.out
        self.nets = nets.Nets(self.arguments.data, self.arguments.nets, stand_ins=self.quick)
        self.out.mkdir(parents=True, exist_ok=True)

    def sized(self, *values):
        """The value for this size, of one for each."""
        return dict(zip(SIZES, values, strict=True))[self.arguments.size]

    def paper_attack(self, norm):
        return getattr(cw.attacks, norm)(**({"steps": 30} if self.quick else {}))

    def checkpoint(self, *names):
        return self.out.joinpath("checkpoints", self.arguments.size, self.name, *names)

    def cases(self, name, attack, net_name, count, **options):
        """One row for each of the best, average and worst case, on 256 levels."""
        net, (x, labels) = self.nets.load(net_name), self.nets.test_set(net_name, count)
        folder = self.checkpoint(net_name, name)
        found = cw.target_cases(attack, net, x, labels, levels=256, checkpoint=folder, **options)
        return [{"net": net_name, "attack": name, "case": case, **summarise(getattr(found, case))} for case in CASES]

    def report(self, rows, name=None):
        table = cw.Table(rows)
        table.to_csv(self.out / f"{name or self.name}.csv")
        print(table)
        return table

    def save(self, figure, name=None):
        figure.savefig(self.out / f"{name or self.name}.png", dpi=90)


def random_targets(labels, classes=10):
    return (labels + np.random.default_rng(0).integers(1, classes, len(labels))) % classes


def panels(count):
    figure = Figure(figsize=(4.2 * count, 3), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]
