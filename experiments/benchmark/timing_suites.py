"""Seconds for each attack and each way of calling, on four kinds of model, compile time included."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import cw_jax as cw
from cw_jax import cli
from cw_jax.norms import NAMES
from experiments.benchmark import timing_models
from experiments.benchmark.measure import timed

ATTACKS = {
    **{f"minimal {norm}": cw.attacks.minimal(norm, passes=100) for norm in NAMES},
    **{name: getattr(cw.attacks, name)() for name in ("l2", "linf", "l0")},
    **{name: getattr(cw.baselines, name)() for name in cw.baselines.__all__},
}


def attack_times(bench):
    """Through `cw.run`."""
    for name, model, x, labels in _subjects(bench):
        for title, attack in ATTACKS.items():
            call = functools.partial(cw.run, attack, model, progress=False)
            yield {"model": name, "attack": title, **_growing(call, x, labels, bench.longest)}


def interface_times(bench):
    """`minimal` in L2 at 100 passes."""
    attack = ATTACKS["minimal l2"]
    for name, model, x, labels in _subjects(bench):
        with tempfile.TemporaryDirectory() as folder:
            calls = {
                "direct call": functools.partial(attack, model),
                "cw.run": functools.partial(cw.run, attack, model, progress=False),
                "cw.evaluate": functools.partial(cw.evaluate, model, norms="l2", passes=100, progress=False),
                "command line": functools.partial(_command, name, Path(folder)),
            }
            for title, call in calls.items():
                yield {"model": name, "interface": title, **_growing(call, x, labels, bench.longest)}


def _growing(call, x, labels, longest):
    """First calls, and one input again. 10,000 inputs are left out if they would take over `longest` seconds."""

    def seconds(count):
        return timed(lambda: call(np.resize(x, (count, *x.shape[1:])), np.resize(labels, count)))[1]

    first, again = seconds(1), seconds(1)
    row = {"1": first, "1 again": again, "100": seconds(100)}
    if 100 * (row["100"] - first) < longest and 100 * seconds(100) < longest:
        row["10,000"] = seconds(10_000)
    return row


def _subjects(bench):
    for name in timing_models.BUILDERS:
        if not bench.only or name in bench.only:
            model, x = timing_models.BUILDERS[name](), timing_models.inputs(name)
            yield name, model, x, np.asarray(model(x).argmax(1))


def _command(name, folder, x, labels):
    np.savez(folder / "data.npz", x=x, y=labels)
    command = [sys.executable, "-m", "cw_jax", "evaluate", "--model", f"{timing_models.__name__}:{name}"]
    command += ["--data", folder / "data.npz", "--count", len(x), "--norm", "l2", "--passes", 100]
    command += ["--out", folder / "report", "--overwrite"]
    done = subprocess.run(
        list(map(str, command)), capture_output=True, env=os.environ | {"XDG_CACHE_HOME": str(folder)}
    )
    if done.returncode not in (0, cli.WARNED):
        raise RuntimeError(done.stderr.decode())


SUITES = {suite.__name__: suite for suite in (attack_times, interface_times)}
