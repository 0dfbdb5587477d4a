"""A step of adversarial training with `minimal` at 10 passes, against PGD-10 written by hand in JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import cw_jax as cw
from experiments.benchmark.measure import timed

BUDGET, PASSES, BATCH, STEPS, HELD_OUT = 0.1, 10, 64, 200, 200
ATTACK = cw.attacks.minimal("linf", passes=PASSES)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = nnx.Conv(1, 16, (3, 3), 2, rngs=rngs), nnx.Conv(16, 32, (3, 3), 2, rngs=rngs)
        self.norms = nnx.List([nnx.BatchNorm(width, momentum=0.9, rngs=rngs) for width in (16, 32)])
        self.hidden, self.last = nnx.Linear(32 * 7 * 7, 100, rngs=rngs), nnx.Linear(100, 10, rngs=rngs)

    def __call__(self, x):
        for convolution, norm in zip((self.first, self.second), self.norms, strict=True):
            x = nnx.relu(norm(convolution(x)))
        return self.last(nnx.relu(self.hidden(x.reshape(len(x), -1))))


def loss(model, x, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()


def with_minimal(model, x, labels, key):
    """The recipe of docs/training.md."""
    result = ATTACK(model, x, labels, key=key)
    distance = result.distance.reshape(-1, 1, 1, 1)
    return jnp.clip(x + (result.x - x) * jnp.where(distance > 0, BUDGET / distance, 0), 0, 1)


def with_pgd(model, x, labels, key):
    """Unrolled, since XLA's CPU backend is several times slower on a loop."""
    point = jnp.clip(x + jax.random.uniform(key, x.shape, x.dtype, -BUDGET, BUDGET), 0, 1)
    for _ in range(PASSES):
        point += BUDGET / 4 * jnp.sign(jax.grad(functools.partial(loss, model))(point, labels))
        point = jnp.clip(point, x - BUDGET, x + BUDGET).clip(0, 1)
    return point


@functools.partial(nnx.jit, static_argnums=0)
def train_step(attack, model, optimizer, x, labels, key):
    examples = attack(nnx.view(model, use_running_average=True), x, labels, key)
    optimizer.update(model, nnx.grad(loss)(model, examples, labels))
    return examples


def training(bench):
    x, labels = cw.zoo.digits()
    for name, attack in {"minimal": with_minimal, "PGD-10": with_pgd, "none": lambda model, x, *_: x}.items():
        model, random, seconds = Net(nnx.Rngs(0)), np.random.default_rng(0), []
        optimizer = nnx.Optimizer(model, optax.adam(2e-3), wrt=nnx.Param)
        for step in range(max(2, round(STEPS * bench.scale))):
            rows = random.choice(len(x) - HELD_OUT, BATCH, replace=False)
            arguments = attack, model, optimizer, x[rows], labels[rows], jax.random.key(step)
            seconds.append(timed(functools.partial(train_step, *arguments))[1])
        model.eval()
        result = cw.run(cw.attacks.within("linf", BUDGET), model, x[-HELD_OUT:], labels[-HELD_OUT:], progress=False)
        yield {
            "attack": name,
            "ms a step": 1000 * np.median(seconds[1:]),
            "first step, s": seconds[0],
            "clean accuracy": np.mean(result.status != cw.Status.ALREADY),
            "robust accuracy": 1 - result.success.mean(),
        }


SUITES = {"training": training}
