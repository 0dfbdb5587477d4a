"""Seconds for each attack through each interface, on four kinds of model, compile time included."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import cw_jax as cw
from cw_jax import cli
from cw_jax.execution import programs
from cw_jax.norms import NAMES
from experiments.benchmark import timing_models
from experiments.benchmark.measure import CompileClock, timed

PASSES, BUDGET = 100, 0.1
ATTACKS = {
    **{f"minimal-{norm}": cw.attacks.minimal(norm, passes=PASSES) for norm in NAMES},
    "within-linf": cw.attacks.within("linf", BUDGET),
    **{name: build() for name, build in cli.ATTACKS.items()},
}


def _run(model, title, x, labels, folder):
    return cw.run(ATTACKS[title], _built(model), x, labels, progress=False)


def _direct(model, title, x, labels, folder):
    return ATTACKS[title](_built(model), x, labels)


def _evaluate(model, title, x, labels, folder):
    further = [ATTACKS[title]] * (title in cli.ATTACKS)
    asked = {"budgets": {"linf": BUDGET}} if "within" in title else {"norms": ATTACKS[title].norm, "passes": PASSES}
    cw.evaluate(_built(model), x, labels, **asked, attacks=further, progress=False)


def _command(model, title, x, labels, folder):
    np.savez(folder / "data.npz", x=x, y=labels)
    command = [sys.executable, "-m", "cw_jax", "evaluate", "--model", f"{timing_models.__name__}:{model}"]
    command += ["--data", folder / "data.npz", "--count", len(x)]
    command += (
        ["--budget", f"linf={BUDGET}"] if "within" in title else ["--norm", ATTACKS[title].norm, "--passes", PASSES]
    )
    command += ["--out", folder / "report", "--overwrite", *["--attack", title] * (title in cli.ATTACKS)]
    done = subprocess.run(list(map(str, command)), capture_output=True)
    if done.returncode not in (0, cli.WARNED):
        raise RuntimeError(done.stderr.decode())


INTERFACES = {"direct": _direct, "run": _run, "evaluate": _evaluate, "command": _command}


def timing(bench):
    for model in timing_models.BUILDERS:
        if not bench.only or model in bench.only:
            for title in bench.attacks:
                yield from _interfaces(bench, model, title)


def _interfaces(bench, model, title):
    """Each starts with nothing compiled. The first one's pace decides whether 10,000 inputs are affordable."""
    x, affordable = timing_models.inputs(model), None
    labels = np.asarray(_built(model)(x).argmax(1))

    def seconds(interface, count, folder):
        data = np.resize(x, (count, *x.shape[1:])), np.resize(labels, count)
        return timed(lambda: INTERFACES[interface](model, title, *data, Path(folder)))[1]

    for interface in bench.interfaces:
        programs.forget()
        jax.clear_caches()
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, CW_JAX_CACHE_DIR=folder):
            row = {name: seconds(interface, 1, folder) for name in ("1", "1 again")}
            with CompileClock() as clock:
                row["100"] = seconds(interface, 100, folder)
            if affordable is None:
                roughly = 100 * (row["100"] - clock.seconds) < bench.longest + 150  # Compiling has unclocked parts.
                affordable = roughly and 100 * seconds(interface, 100, folder) < bench.longest
            if affordable:
                row["10,000"] = seconds(interface, 10_000, folder)
        yield {"model": model, "attack": title, "interface": interface, **row}


@functools.cache
def _built(model):
    return timing_models.BUILDERS[model]()


SUITES = {"timing": timing}
