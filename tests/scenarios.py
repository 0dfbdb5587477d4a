"""Programs that need a process of their own: `python -m tests.scenarios NAME ARGUMENTS...`."""

import functools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import cw_jax as cw
from cw_jax.execution import driver
from cw_jax.execution.buffer import ResultBuffer
from tests import known
from tests.known import assert_close_above, assert_real, run

MINIMAL = cw.attacks.minimal("l2", passes=100)


def launch(*arguments):
    command = [sys.executable, "-m", "tests.scenarios", *map(str, arguments)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment)


def eight_devices():
    jax.config.update("jax_num_cpu_devices", 8)
    model, x = known.random_linear(0, count=37)
    mask, labels = np.random.default_rng(0).random(x.shape) < 0.9, np.arange(37) % 5 == 0
    for attack, options in ((MINIMAL, {}), (cw.attacks.linf(), {"labels": labels, "mask": mask, "chunk_size": 2})):
        with jax.default_device(jax.devices()[0]):
            alone = run(attack, model, x, **options)
        spread = run(attack, model, x, **options)
        assert np.array_equal(spread.status, alone.status) and np.array_equal(spread.label, alone.label)
        np.testing.assert_allclose(spread.distance, alone.distance, rtol=0.02)
    # The default axis type is Explicit.
    mesh = jax.make_mesh((3, 2), ("a", "b"), devices=jax.devices()[2:])
    for result in (run(MINIMAL, model, x, mesh=mesh), jax.jit(lambda x: MINIMAL(model, x, mesh=mesh))(x)):
        assert_real(result, model, x)
        assert_close_above(result.distance, known.exact_distances("l2", model, x))
    with jax.set_mesh(mesh):
        placed = jax.device_put(model, jax.P())
        assert_real(run(MINIMAL, placed, x, mesh=mesh), model, x)
        assert_real(jax.device_get(MINIMAL(model, x)), model, x)
        assert_real(jax.device_get(MINIMAL(model, x, mesh=mesh)), model, x)
        sharded = jax.device_put(x[:36], jax.P("a"))
        for call in (functools.partial(MINIMAL, model), jax.jit(functools.partial(MINIMAL, model))):
            result = call(sharded)
            assert (result.x - sharded).shape == sharded.shape
            assert_real(jax.device_get(result), model, x[:36])
        assert_real(jax.device_get(jax.jit(lambda x: MINIMAL(model, x, mesh=mesh))(sharded)), model, x[:36])
    for call in (MINIMAL, jax.jit(MINIMAL)):
        assert_real(jax.device_get(call(placed, sharded)), model, x[:36])
    assert MINIMAL(model, jax.device_put(x, jax.devices()[1])).x.devices() == {jax.devices()[1]}


def one_input_on_eight_devices():
    jax.config.update("jax_num_cpu_devices", 8)
    (linear, x), batches = known.random_linear(0, count=1), []
    attack = cw.attacks.l2(search=cw.search.parallel(5, 2), restarts=3, steps=50)
    with jax.default_device(jax.devices()[0]):
        alone = run(attack, linear, x)
    spread = run(attack, known.observed(linear, batches.append), x, mesh=jax.make_mesh((8,), ("d",)))
    assert_real(spread, linear, x)
    np.testing.assert_allclose(spread.distance, alone.distance, rtol=1e-3)
    assert set(batches) == {1, 2, 4}, "the clean pass, 15 lanes as 2 for each device, and the verdict"
    assert batches.count(2) >= 8 * (spread.passes[0] // 15)


def options_on_four_devices():
    jax.config.update("jax_num_cpu_devices", 4)
    x, shifts = np.tile(np.float32([0.5, 0.5, 1, 0]), (7, 1)), np.linspace(0.1, 0.4, 7)
    options = {"one_hot": [[2, 3]], "weights": [2, 9, 9, 9], "context": shifts, "start": x + 1, "history": True}
    result = run(MINIMAL, lambda x, shift: x[:, 0] - shift, x, [0.5], goal=lambda y, label: y - label, **options)
    assert_close_above(result.history.distance[:, -1], 2 * shifts)


def a_pytorch_module_on_four_devices():
    import torch

    jax.config.update("jax_num_cpu_devices", 4)
    (model, x), module = known.random_linear(0, count=7), torch.nn.Linear(60, 2).eval()
    module.weight.data, module.bias.data = (torch.tensor(np.asarray(part).T) for part in model.args)
    with mock.patch.object(driver, "Driver", wraps=driver.Driver) as made:
        result = run(MINIMAL, module, x)
    assert made.call_args.args[1].layout.shards == 4
    assert_close_above(result.distance, known.exact_distances("l2", model, x))


def host(port, index, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh, (model, x) = jax.make_mesh((4,), ("d",)), known.random_linear(0, count=23)
    result = run(MINIMAL, model, x, mesh=mesh, chunk_size=4, checkpoint=Path(folder, index))
    assert_real(result, model, x)
    assert_close_above(result.distance, known.exact_distances("l2", model, x))
    if index == "1":
        next(Path(folder, index).iterdir()).unlink()
    assert np.array_equal(run(MINIMAL, model, x, mesh=mesh, chunk_size=4, checkpoint=Path(folder, index)).x, result.x)
    shared = run(cw.attacks.l2(search=cw.search.parallel(8, 2), steps=100), model, x[:1], mesh=mesh)
    assert_close_above(shared.distance, known.exact_distances("l2", model, x[:1]), 0.03)
    interrupt_one_host(index == "1", model, x, mesh)


def interrupt_one_host(this_one, model, x, mesh):
    def enter_and_interrupt(*args, enter=ResultBuffer.add):
        enter(*args)
        if this_one:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.5)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(ResultBuffer, "add", enter_and_interrupt), pytest.raises(KeyboardInterrupt) as caught:
        run(MINIMAL, model, x, mesh=mesh, chunk_size=4)
    assert len(caught.value.rows) == 12, "the first of two chunks"
    assert_real(caught.value.result, model, x[caught.value.rows])


def long_run(folder, out):
    """Saves often, and takes a few seconds."""
    driver.SAVE_SECONDS = 0
    # A process started in the background inherits SIGINT as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, x = known.random_linear(0, count=96)
    model = cw.models.guarded(model, jax.jit(lambda x, logits: jax.nn.relu(logits).sum(1) >= 0))
    attack = cw.attacks.l2(objective=functools.partial(cw.objectives.f6), steps=400, early_stop=None, restarts=2)
    try:
        cw.save(out, run(attack, model, x, chunk_size=4, checkpoint=folder))
    except KeyboardInterrupt as interrupt:
        assert_real(interrupt.result, model, x[interrupt.rows])
        cw.save(out, interrupt.result)
        raise


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
