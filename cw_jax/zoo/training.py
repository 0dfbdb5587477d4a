"""Training the paper's nets with optax, plainly or with defensive distillation."""

from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from tqdm.auto import trange

from cw_jax.zoo.nets import PaperNet

BATCH = 128


def train(
    model: PaperNet,
    x: np.ndarray,
    labels: np.ndarray,
    *,
    epochs: int = 50,
    temperature: float = 1.0,
    seed: int = 0,
    progress: bool = True,
) -> PaperNet:
    """Return a trained copy of `model`, given images in [0, 1] and their classes or class probabilities.

    Momentum, dropout and batch size are the paper's; the rate follows a cosine, so short runs converge too.
    """
    batches = len(x) // BATCH
    if batches == 0:
        raise ValueError(f"Training needs at least {BATCH} images; got {len(x)}.")
    wanted = np.eye(10, dtype=np.float32)[labels] if labels.ndim == 1 else labels
    graph, state = nnx.split(model)
    weights, structure = jax.tree.flatten(state)
    schedule = optax.cosine_decay_schedule(0.05, epochs * batches)
    optimizer = optax.chain(optax.clip_by_global_norm(2.0), optax.sgd(schedule, momentum=0.9, nesterov=True))

    @jax.jit
    def step(weights: Any, momentum: Any, images: jax.Array, wanted: jax.Array, index: int) -> tuple[Any, Any]:
        def loss(weights: Any) -> jax.Array:
            net = nnx.merge(graph, jax.tree.unflatten(structure, weights))
            logits = net(images, jax.random.fold_in(jax.random.key(seed), index))
            return optax.softmax_cross_entropy(logits / temperature, wanted).mean()

        updates, momentum = optimizer.update(jax.grad(loss)(weights), momentum)
        return optax.apply_updates(weights, updates), momentum

    momentum, shuffler = optimizer.init(weights), np.random.default_rng(seed)
    for epoch in trange(epochs, desc="training", unit="epoch", disable=not progress):
        order = shuffler.permutation(len(x))[: batches * BATCH].reshape(batches, BATCH)
        for index, rows in enumerate(order, start=epoch * batches):
            weights, momentum = step(weights, momentum, x[rows], wanted[rows], index)
    return nnx.merge(graph, jax.tree.unflatten(structure, weights))


def distill(model: PaperNet, x: np.ndarray, labels: np.ndarray, temperature: float, **settings: Any) -> PaperNet:
    """Defensive distillation: train a teacher at `temperature`, then a student on its soft labels.

    As in the authors' code, one epoch at temperature 1 initialises both. `settings` go to `train`.
    """
    start = train(model, x, labels, **{**settings, "epochs": 1})
    teacher = train(start, x, labels, temperature=temperature, **settings)
    soft_labels = np.asarray(jax.nn.softmax(logits(teacher, x) / temperature))
    return train(start, x, soft_labels, temperature=temperature, **settings)


def logits(model: PaperNet, x: np.ndarray) -> np.ndarray:
    """The net's logits on a whole data set."""
    apply = jax.jit(lambda model, images: model(images))
    return np.concatenate([apply(model, x[start : start + BATCH]) for start in range(0, len(x), BATCH)])
