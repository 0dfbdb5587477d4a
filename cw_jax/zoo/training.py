"""Training the paper's nets with optax, plainly or with defensive distillation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm.auto import trange

from cw_jax import cpu
from cw_jax.arguments import require_count, require_range
from cw_jax.zoo.nets import CLASSES, PaperNet

BATCH = 128
RATE = 0.05
# Each step scales these updates by its own rate, so that runs of any length share one program.
OPTIMIZER = optax.chain(optax.clip_by_global_norm(2.0), optax.sgd(1.0, momentum=0.9, nesterov=True))


def train(
    model: PaperNet,
    x: Any,
    labels: Any,
    *,
    epochs: int = 50,
    temperature: float = 1.0,
    weight_decay: float = 0.0,
    seed: int = 0,
    progress: bool = True,
) -> PaperNet:
    """Return a trained copy of `model`, given NHWC images (uint8, or in [0, 1]) and classes or class probabilities.

    Momentum, dropout and batch size are the paper's; the rate follows a cosine, so short runs converge too.
    """
    wanted, batches = _probabilities(x, np.asarray(labels)), len(x) // BATCH
    total, temperature = require_count("epochs", epochs) * batches, require_range("temperature", temperature, 0)
    graph, state = nnx.split(model)
    weights, structure = jax.tree.flatten(state)
    momentum, shuffler = OPTIMIZER.init(weights), np.random.default_rng(seed)
    data, index = (
        jax.device_put((x, wanted, jax.random.key(seed), total, float(temperature), weight_decay)),
        jnp.int32(0),
    )
    for _ in trange(epochs, desc="training", unit="epoch", disable=not progress):
        order = jax.device_put(shuffler.permutation(len(x))[: batches * BATCH].reshape(batches, BATCH))
        for _ in range(batches):
            weights, momentum, index = _step(graph, structure, weights, momentum, index, order, data)
    return nnx.merge(graph, jax.tree.unflatten(structure, weights))


def distill(model: PaperNet, x: Any, labels: Any, temperature: float, **settings: Any) -> PaperNet:
    """Defensive distillation: train a teacher at `temperature`, then a student on its soft labels.

    As in the authors' code, one epoch at temperature 1 initialises both. `settings` go to `train`.
    """
    require_range("temperature", temperature, 0)
    start = train(model, x, labels, **{**settings, "epochs": 1})
    teacher = train(start, x, labels, temperature=temperature, **settings)
    soft_labels = np.asarray(jax.nn.softmax(logits(teacher, x) / temperature))
    return train(start, x, soft_labels, temperature=temperature, **settings)


def accuracy(model: PaperNet, x: Any, labels: Any) -> float:
    """The share of these images that the net classifies correctly."""
    return float(np.mean(logits(model, x).argmax(1) == np.ravel(labels)))


def logits(model: PaperNet, x: Any) -> np.ndarray:
    blocks = np.resize(x, (-(-len(x) // BATCH), BATCH, *x.shape[1:]))
    return np.concatenate([_apply(model, block) for block in blocks])[: len(x)]


@jax.jit
def _apply(model: PaperNet, images: jax.Array) -> jax.Array:
    return model(_in_unit_range(images))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(graph: Any, structure: Any, weights: Any, momentum: Any, index: jax.Array, order: Any, data: Any) -> Any:
    (x, wanted, key, total, temperature, weight_decay), rows = data, order[index % len(order)]

    def loss(weights: Any) -> jax.Array:
        net = nnx.merge(graph, jax.tree.unflatten(structure, weights))
        scores = net(_in_unit_range(x[rows]), jax.random.fold_in(key, index)) / temperature
        return optax.softmax_cross_entropy(scores, wanted[rows]).mean()

    gradient = cpu.tuned(lambda: jax.grad(loss)(weights))
    updates, momentum = OPTIMIZER.update(optax.tree.add_scale(gradient, weight_decay, weights), momentum)
    rate = RATE * (1 + jnp.cos(jnp.pi * index / total)) / 2
    return optax.tree.add_scale(weights, rate, updates), momentum, index + 1


def _in_unit_range(images: jax.Array) -> jax.Array:
    return images / np.float32(255) if images.dtype == np.uint8 else images


def _probabilities(x: Any, labels: np.ndarray) -> np.ndarray:
    if x.ndim != 4 or len(x) < BATCH:
        raise ValueError(f"Training needs at least {BATCH} images of shape (height, width, channels); got {x.shape}.")
    if x.dtype != np.uint8 and not 0 <= x.min() <= x.max() <= 1:
        raise ValueError(f"Images must be uint8 or lie in [0, 1]; these range from {x.min():g} to {x.max():g}.")
    if labels.shape == (len(x), CLASSES):
        return labels.astype(np.float32)
    if labels.size != len(x) or not np.isin(labels, range(CLASSES)).all():
        raise ValueError(f"Each of the {len(x)} images needs a class from 0 to {CLASSES - 1}, or their probabilities.")
    return np.eye(CLASSES, dtype=np.float32)[labels.ravel().astype(int)]
