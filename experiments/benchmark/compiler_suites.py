"""What XLA plans for an H100: the kernel launches and waits in a step, and memory. Run with JAX_PLATFORMS=cpu."""

import jax
import numpy as np

import cw_jax as cw
from cw_jax.core import engine
from cw_jax.execution.call import Call
from cw_jax.execution.chunking import Chunking
from cw_jax.execution.layout import lane_bytes
from cw_jax.norms import NAMES
from experiments.benchmark import h100, launches, timing_models

INPUTS = 256
ATTACKS = {
    **{f"minimal {norm}": cw.attacks.minimal(norm) for norm in NAMES},
    "within linf": cw.attacks.within("linf", 0.1),
    **{name: getattr(cw.attacks, name)() for name in ("l2", "linf", "l0")},
}


def kernels(bench):
    for name in ("mnist", "resnet", "transformer"):
        if not bench.only or name in bench.only:
            model, x = timing_models.BUILDERS[name](), _inputs(name)
            alone = model_launches(model, x)
            for title, attack in ATTACKS.items() if name == "mnist" else [("minimal l2", ATTACKS["minimal l2"])]:
                step = in_one_step(attack, model, x)
                yield {"model": name, "attack": title, "outside the model": step["launches"] - alone, **step}


def planned_memory(bench):
    models = {name: (build(), _inputs(name)) for name, build in timing_models.BUILDERS.items()}
    models["inception"] = cw.zoo.inception_v3(), np.zeros((32, 299, 299, 3), np.float32)
    for name, (model, x) in models.items():
        if not bench.only or name in bench.only:
            planned, estimated = lane_memory(ATTACKS["minimal l2"], model, x)
            row = {"planned MB": planned / 1e6, "estimated MB": estimated / 1e6}
            yield {"model": name, **row, "planned / estimated": planned / estimated}


def in_one_step(attack, model, x):
    job, loop = _loop(attack, model, x)
    counts = launches.in_one_trip(loop.as_text())
    return {name: counts[name] / job.burst for name in ("launches", "waits")}


def model_launches(model, x):
    """In a loop of nothing but its gradient."""

    def ascend(model, x, steps):
        gradient = jax.grad(lambda x: (model(x) ** 2).sum())
        with jax.default_matmul_precision("highest"):
            return jax.lax.fori_loop(0, steps, lambda _, x: gradient(x), x)

    return launches.in_one_trip(h100.compiled(ascend, model, x, np.int32(1)).as_text())["launches"]


def lane_memory(attack, model, x):
    """In bytes: XLA's plan for the loop and its state, and the estimate that sizes batches."""
    job, loop = _loop(attack, model, x)
    plan = loop.memory_analysis()
    return (plan.temp_size_in_bytes + plan.output_size_in_bytes) / len(x), lane_bytes(job.setting.model)


def _loop(attack, model, x):
    with h100.shaping_programs():
        call = Call.on_host(attack, model, x, None, {})
        job, count = Chunking.fit(call).job(call), len(x)

    def started(job, inputs):
        rows = engine.clean_pass(job.setting, inputs, count, count)
        return engine.initialize(job, rows, count, count)._replace(clean=rows.clean)

    rows = jax.eval_shape(started, job, call.inputs)
    return job, h100.compiled(lambda *args: engine.advance(*args, count), job, rows, np.int32(1), donate_argnums=1)


def _inputs(name):
    return np.resize(x := timing_models.inputs(name), (INPUTS, *x.shape[1:]))


SUITES = {suite.__name__: suite for suite in (kernels, planned_memory)}
