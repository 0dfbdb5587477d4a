"""Seconds for each attack and each feature through each interface, compile time included."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

import cw_jax as cw
from cw_jax import cli
from cw_jax.execution import programs
from cw_jax.norms import NAMES
from experiments.benchmark import feature_models, measure, timing_models

PASSES, BUDGET = 100, 0.1
ATTACKS = {
    **{f"minimal-{norm}": cw.attacks.minimal(norm, passes=PASSES) for norm in NAMES},
    "within-linf": cw.attacks.within("linf", BUDGET),
    **{name: build() for name, build in cli.ATTACKS.items()},
}


class Timed(NamedTuple):
    case: feature_models.Case
    title: str  # Of the attack.
    model: object
    labels: np.ndarray

    @classmethod
    def of(cls, case, title):
        model, glance = case.build(), cw.attacks.minimal(passes=1)
        return cls(case, title, model, cw.run(glance, model, case.x, progress=False, **case.options).label)

    @property
    def attack(self):
        attack = ATTACKS[self.title]
        return attack.replace(passes=self.case.passes) if self.title.startswith("minimal") else attack

    def arguments(self, count):
        """The model, inputs and labels, and the options."""

        def rows(values):
            return np.resize(values, (count, *values.shape[1:]))

        options = self.case.options
        resized = {name: rows(options[name]) for name in feature_models.PER_INPUT if name in options}
        return (self.model, rows(self.case.x), rows(self.labels)), options | resized


def _run(timed, arguments, options, folder):
    return cw.run(timed.attack, *arguments, **options, progress=False)


def _direct(timed, arguments, options, folder):
    return timed.attack(*arguments, **options)


def _evaluate(timed, arguments, options, folder):
    asked = {"norms": timed.attack.norm, "passes": timed.case.passes}
    asked = {"budgets": {"linf": BUDGET}} if "within" in timed.title else asked
    cw.evaluate(*arguments, **asked, **options, attacks=[timed.attack] * (timed.title in cli.ATTACKS), progress=False)


def _command(timed, arguments, options, folder):
    (_, x, labels), build, title = arguments, timed.case.build, timed.title
    np.savez(folder / "data.npz", x=x, y=labels)
    command = [sys.executable, "-m", "cw_jax", "evaluate", "--model", f"{build.__module__}:{build.__name__}"]
    command += ["--data", folder / "data.npz", "--count", len(x), *timed.case.flags]
    asked = ["--norm", timed.attack.norm, "--passes", timed.case.passes]
    command += ["--budget", f"linf={BUDGET}"] if "within" in title else asked
    command += ["--out", folder / "report", "--overwrite", *["--attack", title] * (title in cli.ATTACKS)]
    done = subprocess.run(list(map(str, command)), capture_output=True)
    if done.returncode not in (0, cli.WARNED):
        raise RuntimeError(done.stderr.decode())


INTERFACES = {"direct": _direct, "run": _run, "evaluate": _evaluate, "command": _command}


def timing(bench):
    for name, build in timing_models.BUILDERS.items():
        if not bench.only or name in bench.only:
            timed = Timed.of(feature_models.Case(build, timing_models.inputs(name)), "")
            for title in bench.attacks:
                for row in _interfaces(bench, timed._replace(title=title)):
                    yield {"model": name, "attack": title, **row}


def features(bench):
    for name, case in feature_models.cases().items():
        if not bench.only or name in bench.only:
            for row in _interfaces(bench, Timed.of(case, "minimal-l2")):
                yield {"feature": name, **row}


def _interfaces(bench, timed):
    """Each starts with nothing compiled. The first one's pace decides whether 10,000 inputs are affordable."""
    affordable = None

    def seconds(interface, count, folder):
        given = timed.arguments(count)
        return measure.timed(lambda: INTERFACES[interface](timed, *given, Path(folder)))[1]

    for interface in bench.interfaces:
        if interface == "command" and timed.case.flags is None:
            continue
        programs.forget()
        jax.clear_caches()
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, CW_JAX_CACHE_DIR=folder):
            row = {name: seconds(interface, 1, folder) for name in ("1", "1 again")}
            with measure.CompileClock() as clock:
                row["100"] = seconds(interface, 100, folder)
            if affordable is None:
                roughly = 100 * (row["100"] - clock.seconds) < bench.longest + 150  # Compiling has unclocked parts.
                affordable = roughly and 100 * seconds(interface, 100, folder) < bench.longest
            if affordable:
                row["10,000"] = seconds(interface, 10_000, folder)
        yield {"interface": interface, **row}


SUITES = {"timing": timing, "features": features}
