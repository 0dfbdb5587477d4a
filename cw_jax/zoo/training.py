"""Training the paper's nets with optax, plainly or with defensive distillation."""

from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from numpy.typing import ArrayLike
from tqdm.auto import trange

from cw_jax._jaxpr import cpu
from cw_jax._jaxpr.context import compiler_options
from cw_jax.core.arguments import require_count, require_range
from cw_jax.execution.layout import first_device
from cw_jax.zoo.nets import CLASSES, PaperNet

BATCH = 128
CPU_GROUP = 8  # Images whose activations stay in one core's cache, which about halves the time.
PAPER_SGD = optax.chain(optax.clip_by_global_norm(2.0), optax.sgd(0.05, momentum=0.9, nesterov=True))

Images = np.ndarray | jax.Array
Weights = list[jax.Array]
Carry = tuple[Weights, optax.OptState, jax.Array]  # The last is the number of steps taken.


class Settings(TypedDict, total=False):
    """What `distill` passes on to `train`."""

    epochs: int
    optimizer: optax.GradientTransformation
    seed: int
    progress: bool


def train(
    model: PaperNet,
    x: Images,
    labels: ArrayLike,
    *,
    epochs: int = 50,
    temperature: float = 1.0,
    optimizer: optax.GradientTransformation = PAPER_SGD,
    seed: int = 0,
    progress: bool = True,
) -> PaperNet:
    """Train a net, with the paper's dropout and batch size.

    The optimizer's steps fade along a cosine, so short runs converge too.

    Args:
        model: The net to start from. It is not changed.
        x: At least 128 NHWC images, uint8 or in [0, 1].
        labels: For each image, a class from 0 to 9, or the probabilities of the ten.
        epochs: How many times to go through the images.
        temperature: The loss divides the logits by this.
        optimizer: Any optax transformation. The default is SGD at 0.05, with Nesterov momentum and clipped gradients.
        seed: For the order of the images, and for dropout.
        progress: Whether to show a progress bar.

    Returns:
        A trained copy of `model`.

    Example:
        >>> from flax import nnx
        >>> net, (x, labels) = cw.zoo.PaperNet(filters=2, hidden=8, rngs=nnx.Rngs(0)), cw.zoo.digits(128)
        >>> trained = cw.zoo.train(net, x, labels, epochs=1, progress=False)
        >>> np.array_equal(cw.zoo.logits(trained, x), cw.zoo.logits(net, x))
        False
    """
    wanted, batches = _probabilities(x, np.asarray(labels)), len(x) // BATCH
    total, temperature = require_count("epochs", epochs) * batches, require_range("temperature", temperature, 0)
    graph, state = nnx.split(model)
    weights, structure = jax.tree.flatten(state)
    carry, shuffler = (weights, optimizer.init(weights), jnp.int32(0)), np.random.default_rng(seed)
    data = jax.device_put((x, wanted, jax.random.key(seed), total, float(temperature)))
    step = jax.jit(_step, static_argnums=(0, 1, 2), compiler_options=compiler_options(first_device(None).platform))
    for _ in trange(epochs, desc="training", unit="epoch", disable=not progress):
        order = jax.device_put(shuffler.permutation(len(x))[: batches * BATCH].reshape(batches, BATCH))
        for _ in range(batches):
            carry = step(graph, structure, optimizer, carry, order, data)
        jax.block_until_ready(carry)
    return nnx.merge(graph, jax.tree.unflatten(structure, carry[0]))


def distill(
    model: PaperNet, x: Images, labels: ArrayLike, temperature: float, **settings: Unpack[Settings]
) -> PaperNet:
    """Defensive distillation: train a teacher at `temperature`, then a student on its soft labels.

    As in the authors' code, one epoch at temperature 1 initialises both.

    Args:
        model: The net to start from. It is not changed.
        x: As for `train`.
        labels: As for `train`.
        temperature: Of both nets in training. The paper uses 100.
        **settings: For `train`: `epochs`, `optimizer`, `seed` and `progress`.

    Returns:
        The student, whose logits are not divided by the temperature.

    Example:
        >>> from flax import nnx
        >>> net, (x, labels) = cw.zoo.PaperNet(filters=2, hidden=8, rngs=nnx.Rngs(0)), cw.zoo.digits(128)
        >>> student = cw.zoo.distill(net, x, labels, temperature=100, epochs=1, progress=False)
        >>> cw.zoo.logits(student, x).shape
        (128, 10)
    """
    require_range("temperature", temperature, 0)
    start = train(model, x, labels, **settings | {"epochs": 1})
    teacher = train(start, x, labels, temperature=temperature, **settings)
    soft_labels = np.asarray(jax.nn.softmax(logits(teacher, x) / temperature))
    return train(start, x, soft_labels, temperature=temperature, **settings)


def accuracy(model: PaperNet, x: Images, labels: ArrayLike) -> float:
    """The net's accuracy on a whole data set.

    Args:
        model: The net.
        x: NHWC images, uint8 or in [0, 1].
        labels: The class of each.

    Returns:
        The share of the images that the net classifies correctly.

    Example:
        >>> x, labels = cw.zoo.digits(2)
        >>> cw.zoo.accuracy(cw.zoo.load("mnist"), x, labels)
        1.0
    """
    return float(np.mean(logits(model, x).argmax(1) == np.ravel(labels)))


def logits(model: PaperNet, x: Images) -> np.ndarray:
    """Run the net on a whole data set, a batch at a time.

    Args:
        model: The net.
        x: NHWC images, uint8 or in [0, 1].

    Returns:
        Ten logits for each image.

    Example:
        >>> x, labels = cw.zoo.digits(2)
        >>> cw.zoo.logits(cw.zoo.load("mnist"), x).argmax(1).tolist()
        [7, 2]
    """
    return np.concatenate([_apply(model, x[start : start + BATCH]) for start in range(0, len(x), BATCH)])


@jax.jit
def _apply(model: PaperNet, images: jax.Array) -> jax.Array:
    return model(_in_unit_range(images))


def _step(
    graph: nnx.GraphDef[PaperNet],
    structure: jax.tree_util.PyTreeDef,
    optimizer: optax.GradientTransformation,
    carry: Carry,
    order: jax.Array,
    data: tuple[jax.Array, ...],
) -> Carry:
    (weights, memory, index), (x, wanted, key, total, temperature) = carry, data

    def loss(weights: Weights, rows: jax.Array) -> jax.Array:
        net = nnx.merge(graph, jax.tree.unflatten(structure, weights))
        scores = net(_in_unit_range(x[rows]), jax.random.fold_in(jax.random.fold_in(key, index), rows[0]))
        return optax.softmax_cross_entropy(scores / temperature, wanted[rows]).sum() / BATCH

    def add_group(gradient: Weights, rows: jax.Array) -> tuple[Weights, None]:
        return optax.tree.add(gradient, cpu.tuned(lambda: jax.grad(loss)(weights, rows))), None

    groups = order[index % len(order)].reshape(-1, CPU_GROUP if first_device(None).platform == "cpu" else BATCH)
    updates, memory = optimizer.update(
        jax.lax.scan(add_group, optax.tree.zeros_like(weights), groups)[0], memory, weights
    )
    return optax.tree.add_scale(weights, (1 + jnp.cos(jnp.pi * index / total)) / 2, updates), memory, index + 1


def _in_unit_range(images: jax.Array) -> jax.Array:
    return images / np.float32(255) if images.dtype == np.uint8 else images


def _probabilities(x: Images, labels: np.ndarray) -> np.ndarray:
    if x.ndim != 4 or len(x) < BATCH:
        raise ValueError(f"Training needs at least {BATCH} images of shape (height, width, channels); got {x.shape}.")
    if x.dtype != np.uint8 and not 0 <= x.min() <= x.max() <= 1:
        raise ValueError(f"Images must be uint8 or lie in [0, 1]; these range from {x.min():g} to {x.max():g}.")
    if labels.shape == (len(x), CLASSES):
        return labels.astype(np.float32)
    if labels.size != len(x) or not np.isin(labels, range(CLASSES)).all():
        raise ValueError(f"Each of the {len(x)} images needs a class from 0 to {CLASSES - 1}, or their probabilities.")
    return np.eye(CLASSES, dtype=np.float32)[labels.ravel().astype(int)]
