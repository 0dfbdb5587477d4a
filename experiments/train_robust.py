"""Rebuild tests/saved/robust-net.npz: a small net trained against L∞ attacks, with its exact minima on 8 digits."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cw_jax as cw
from tests.known import exact_on_relu_net, relu_net

HIDDEN, RADIUS, STEPS, INPUTS = 14, 0.08, 2000, 8
OPTIMIZER = optax.adam(optax.cosine_decay_schedule(0.02, STEPS))


def logits(weights, x):
    return jax.nn.relu(x @ weights[0] + weights[1]) @ weights[2]


def loss(weights, x, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits(weights, x), labels).mean()


@jax.jit
def train_step(weights, state, x, labels):
    adversarial = x
    for _ in range(5):
        adversarial += RADIUS / 3 * jnp.sign(jax.grad(loss, 1)(weights, adversarial, labels))
        adversarial = jnp.clip(adversarial, x - RADIUS, x + RADIUS).clip(0, 1)
    updates, state = OPTIMIZER.update(jax.grad(loss)(weights, adversarial, labels), state)
    return optax.apply_updates(weights, updates), state


def main():
    x, labels = cw.zoo.digits()
    # 6 × 6 pixels and five classes keep the mixed-integer programs small.
    x, labels = x[labels < 5, 2:-2, 2:-2].reshape(-1, 6, 4, 6, 4).mean((2, 4)).reshape(-1, 36), labels[labels < 5]
    random = np.random.default_rng(0)
    weights = [jnp.float32(0.3 * random.normal(size=shape)) for shape in ((36, HIDDEN), HIDDEN, (HIDDEN, 5))]
    state = OPTIMIZER.init(weights)
    for _ in range(STEPS):
        weights, state = train_step(weights, state, x[50:], labels[50:])
    weights = jax.device_get(weights)
    rows = np.flatnonzero(np.argmax(relu_net(weights, x[:50]), 1) == labels[:50])
    print(f"{len(rows)} of 50 unseen digits are correct")
    x, labels = x[rows[:INPUTS]], labels[rows[:INPUTS]]
    minima = {
        norm: [
            min(exact_on_relu_net(norm, weights, row, label, target) for target in range(5) if target != label)
            for row, label in zip(x, labels, strict=True)
        ]
        for norm in ("linf", "l1", "l0")
    }
    np.savez(Path(__file__).parents[1] / "tests/saved/robust-net.npz", *weights, x=x, labels=labels, **minima)


if __name__ == "__main__":
    main()
