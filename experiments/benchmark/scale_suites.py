"""What a run costs besides the model: idle lanes, growth with the inputs, starting up, and the solver's own work."""

import os
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import cw_jax as cw
from cw_jax import cli
from cw_jax._jaxpr import analysis
from cw_jax.norms import NAMES
from experiments.benchmark import timing_models
from experiments.benchmark.measure import timed

GROWTH = """
import re, sys, time, numpy, cw_jax as cw
(x, labels), count, model = cw.zoo.digits(), int(sys.argv[1]), cw.zoo.load("mnist")
x, labels = numpy.resize(x, (count, 28, 28, 1)), numpy.resize(labels, count)
cw.run(cw.attacks.minimal(passes=100), model, x[:64], labels[:64], progress=False)
began = time.perf_counter()
cw.run(cw.attacks.minimal(passes=100), model, x, labels, progress=False)
peak = re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]  # ru_maxrss would include the parent's.
print(time.perf_counter() - began, int(peak) / 1024, 2 * x.nbytes / 2**20)
"""
LOAD = """
import sys, time, cw_jax as cw
model, (x, labels) = cw.zoo.load("mnist"), cw.zoo.digits(int(sys.argv[1]))
"""
ATTACK = LOAD + 'cw.run(cw.attacks.minimal("l2", passes=100), model, x, labels, progress=False)'
TWO_CALLS = f"""{LOAD}
for _ in range(2):
    began = time.perf_counter()
    cw.run(eval(sys.argv[2]), model, x, labels, progress=False)
    print(time.perf_counter() - began)
"""
NO_CACHE = {"CW_JAX_CACHE_MB": "0"}


def idle(bench):
    """Counts the rows that really pass through the model, by a callback inside it."""
    net, (x, labels), rows = cw.zoo.load("mnist"), cw.zoo.digits(round(500 * bench.scale)), []

    def count(corner):
        rows.append(corner.size)
        return np.zeros_like(corner)

    def model(x):
        corner = jax.lax.stop_gradient(x[:, :1, 0, 0])
        return net(x) + jax.pure_callback(count, corner, corner, vmap_method="broadcast_all")

    for norm in ("l0", "linf"):
        rows.clear()
        with mock.patch.object(analysis, "calls_back", return_value=False):  # The run is laid out as without one.
            passes = cw.run(getattr(cw.attacks, norm)(), model, x, labels, progress=False).passes
        wasted = f"{1 - passes.sum() / sum(rows):.1%}"
        yield {"attack": norm, "inputs": len(x), "fewest passes": passes.min(), "most": passes.max(), "idle": wasted}


def growth(bench):
    _in_a_new_process(GROWTH, 64)  # Compiling has a higher peak than any of these runs, so they load their programs.
    for count in (100, 1000, 10_000):
        count = round(count * bench.scale)
        seconds, peak, data = _in_a_new_process(GROWTH, count)
        yield {"inputs": count, "seconds": seconds, "peak MiB": peak, "of which inputs and results": data}


def startup(bench):
    with tempfile.TemporaryDirectory() as folder:
        x, labels = cw.zoo.digits(1)
        np.savez(f"{folder}/digit.npz", x=x, y=labels)
        command = (
            f"-m cw_jax evaluate --model {timing_models.__name__}:mnist --norm l2 --passes 100 --overwrite".split()
        )
        command += ["--data", f"{folder}/digit.npz", "--out", f"{folder}/report"]

        def seconds(*arguments):
            return timed(lambda: _python(*arguments, CW_JAX_CACHE_DIR=folder))[1]

        yield {"step": "a script that attacks 3 inputs, the first time", "seconds": seconds("-c", ATTACK, 3)}
        # In turn, so that a slow spell of the machine reaches both.
        pairs = [[seconds("-c", script, count) for script in (ATTACK, LOAD)] for count in (1, 2, 4, 5, 8)]
        again, loading = np.median(pairs, 0)
        yield {"step": "the same again, on 1 to 8 inputs", "seconds": again}
        yield {"step": "a script that only imports and loads", "seconds": loading}
        _, *later = (seconds(*command) for _ in range(6))
        yield {"step": "cw-jax evaluate again, on 1 input", "seconds": np.median(later)}
    for attack in ("minimal('l2')", "minimal('l0')", "within('linf', 0.1)", "l2()", "linf()", "l0()"):
        calls = [_in_a_new_process(TWO_CALLS, 1, f"cw.attacks.{attack}", **NO_CACHE) for _ in range(3)]
        yield {"step": f"compiling {attack}", "seconds": np.median([first - second for first, second in calls])}


def inception(bench):
    """The solver's time is that of the same attack on a near-free model of the same shapes."""
    rngs = nnx.Rngs(0)
    x, dense = np.asarray(rngs.uniform((1, 299, 299, 3))), nnx.Linear(299, 1000, rngs=rngs)
    models = cw.zoo.inception_v3(), lambda x: dense(jnp.square(x).reshape(len(x), -1, 299).sum(1))
    attacks = {f"minimal {norm}": cw.attacks.minimal(norm, passes=40) for norm in NAMES}
    attacks["l2"] = cw.attacks.l2(steps=20, search=cw.search.bisection(2))
    for name, attack in attacks.items():
        whole, solver = (_seconds_per_pass(attack, model, x) for model in models)
        yield {
            "attack": name,
            "ms a pass": 1e3 * whole,
            "solver ms": 1e3 * solver,
            "solver / model": solver / (whole - solver),
        }


def _seconds_per_pass(attack, model, x):
    """Leaves out what a call costs when its goal is already met, which is mostly tracing."""
    top = np.argmax(model(x))

    def call(target):
        return timed(lambda: cw.run(attack, model, x, targets=int(target), progress=False))

    _, (_, fixed), (result, seconds) = call(top), call(top), call(top - 1 if top else 1)
    return (seconds - fixed) / (result.passes.sum() - 2)


def _in_a_new_process(script, *arguments, **variables):
    return list(map(float, _python("-c", script, *arguments, **variables).split()))


def _python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, env=os.environ | variables)
    if done.returncode not in (0, cli.WARNED):
        raise RuntimeError(done.stderr.decode())
    return done.stdout


SUITES = {suite.__name__: suite for suite in (idle, growth, startup, inception)}
