"""Measure cw_jax beside other libraries, on the same weights and in the same run."""

import argparse
import functools
import os
import tempfile
from pathlib import Path

import pandas as pd

from cw_jax.norms import NAMES
from experiments.benchmark import (
    accelerator_suites,
    black_box_suites,
    budget_suites,
    compiler_suites,
    masked_suites,
    minimal_suites,
    paper_suites,
    scale_suites,
    segmentation_suites,
    subjects,
    timing_suites,
    torch_suites,
    training_suites,
    workflow_suites,
)

MODULES = (
    paper_suites,
    minimal_suites,
    budget_suites,
    compiler_suites,
    masked_suites,
    black_box_suites,
    workflow_suites,
    torch_suites,
    segmentation_suites,
    training_suites,
    scale_suites,
    timing_suites,
    accelerator_suites,
)
SUITES = {name: suite for module in MODULES for name, suite in module.SUITES.items()}


class Bench:
    """What the suites draw on. Without outside models, the bundled net stands in for all of them."""

    def __init__(self, arguments):
        self.models, self.out, self.scale, self.only = arguments.models, arguments.out, arguments.scale, arguments.only
        self.budgets, self.norms, self.longest = arguments.budgets, arguments.norms, arguments.longest
        self.attacks, self.interfaces, self.recorded = arguments.attacks, arguments.interfaces, arguments.recorded
        self.data = arguments.data
        self.load = functools.cache(lambda name: subjects.load(name, arguments.models, arguments.data))

    def subjects(self, **counts):
        """Correctly classified test inputs from index 600 on. No setting was tuned on those."""
        counts = counts if self.models else {"mnist": max(counts.values())}
        for name, count in counts.items():
            if not self.only or name in self.only:
                yield self.load(name).correct(max(1, round(count * self.scale)), start=600)


def main():
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmark", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--models", type=Path, help="a folder of outside models, laid out as docs/benchmarks.md says")
    parser.add_argument("--data", type=Path, help="a folder holding cifar10.npz and mnist.npz")
    parser.add_argument("--recorded", type=Path, nargs="+", default=[], help="peers' distances, for minimal to reuse")
    parser.add_argument("--only", nargs="+", metavar="MODEL", help="leave out all other models")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of inputs")
    parser.add_argument("--budgets", type=int, nargs="*", default=[100, 300, 1000], help="for minimal and time_to_peer")
    parser.add_argument("--norms", nargs="+", choices=NAMES, default=list(NAMES), help="for minimal and time_to_peer")
    for name, choices in (("--attacks", timing_suites.ATTACKS), ("--interfaces", timing_suites.INTERFACES)):
        parser.add_argument(name, nargs="+", choices=choices, default=list(choices), help="for timing")
    parser.add_argument("--longest", type=float, default=600, help="seconds for one cell of timing")
    parser.add_argument("--out", type=Path, default=Path("results"), help="where tables and plots go")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    # A program from an earlier run would hide the time to compile.
    scratch = tempfile.TemporaryDirectory()
    os.environ["CW_JAX_CACHE_DIR"] = scratch.name
    bench = Bench(arguments)
    for name in arguments.suites:
        rows = []
        for row in SUITES[name](bench):
            rows.append(row)
            pd.DataFrame(rows).to_csv(arguments.out / f"{name}.csv", index=False)
        print(f"\n## {name}\n\n{pd.DataFrame(rows).to_markdown(index=False, floatfmt='.4g')}", flush=True)


if __name__ == "__main__":
    main()
