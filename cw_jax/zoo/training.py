"""Training the paper's nets with optax, plainly or with defensive distillation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm.auto import trange

from cw_jax._jaxpr import cpu
from cw_jax.core.arguments import require_count, require_range
from cw_jax.core.layout import first_device
from cw_jax.execution.programs import compiler_options
from cw_jax.zoo.nets import CLASSES, PaperNet

BATCH = 128
CPU_GROUP = 8  # Images whose activations stay in one core's cache, which about halves the time.
PAPER_SGD = optax.chain(optax.clip_by_global_norm(2.0), optax.sgd(0.05, momentum=0.9, nesterov=True))


def train(
    model: PaperNet,
    x: Any,
    labels: Any,
    *,
    epochs: int = 50,
    temperature: float = 1.0,
    optimizer: optax.GradientTransformation = PAPER_SGD,
    seed: int = 0,
    progress: bool = True,
) -> PaperNet:
    """Return a trained copy of `model`, given NHWC images (uint8, or in [0, 1]) and classes or class probabilities.

    Dropout and batch size are the paper's. The optimizer's steps fade along a cosine, so short runs converge too.
    """
    wanted, batches = _probabilities(x, np.asarray(labels)), len(x) // BATCH
    total, temperature = require_count("epochs", epochs) * batches, require_range("temperature", temperature, 0)
    graph, state = nnx.split(model)
    weights, structure = jax.tree.flatten(state)
    carry, shuffler = (weights, optimizer.init(weights), jnp.int32(0)), np.random.default_rng(seed)
    data = jax.device_put((x, wanted, jax.random.key(seed), total, float(temperature)))
    step = jax.jit(_step, static_argnums=(0, 1, 2), compiler_options=compiler_options(None))
    for _ in trange(epochs, desc="training", unit="epoch", disable=not progress):
        order = jax.device_put(shuffler.permutation(len(x))[: batches * BATCH].reshape(batches, BATCH))
        for _ in range(batches):
            carry = step(graph, structure, optimizer, carry, order, data)
        jax.block_until_ready(carry)
    return nnx.merge(graph, jax.tree.unflatten(structure, carry[0]))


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
    """The net's logits on a whole data set."""
    return np.concatenate([_apply(model, x[start : start + BATCH]) for start in range(0, len(x), BATCH)])


@jax.jit
def _apply(model: PaperNet, images: jax.Array) -> jax.Array:
    return model(_in_unit_range(images))


def _step(graph: Any, structure: Any, optimizer: Any, carry: Any, order: jax.Array, data: Any) -> Any:
    (weights, memory, index), (x, wanted, key, total, temperature) = carry, data

    def loss(weights: Any, rows: jax.Array) -> jax.Array:
        net = nnx.merge(graph, jax.tree.unflatten(structure, weights))
        scores = net(_in_unit_range(x[rows]), jax.random.fold_in(jax.random.fold_in(key, index), rows[0]))
        return optax.softmax_cross_entropy(scores / temperature, wanted[rows]).sum() / BATCH

    def add_group(gradient: Any, rows: jax.Array) -> tuple[Any, None]:
        return optax.tree.add(gradient, cpu.tuned(lambda: jax.grad(loss)(weights, rows))), None

    groups = order[index % len(order)].reshape(-1, CPU_GROUP if first_device(None).platform == "cpu" else BATCH)
    updates, memory = optimizer.update(
        jax.lax.scan(add_group, optax.tree.zeros_like(weights), groups)[0], memory, weights
    )
    return optax.tree.add_scale(weights, (1 + jnp.cos(jnp.pi * index / total)) / 2, updates), memory, index + 1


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
