"""The call that every attack takes, and its path into the engine."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from cw_jax import engine
from cw_jax.models.classifier import Classifier, Model, trace_batch
from cw_jax.problem import Setting
from cw_jax.record import Record
from cw_jax.result import Result
from cw_jax.threat import Inputs, as_batch, describe_inputs, describe_threat

CPU_CACHE_VALUES = 100_000  # The largest activation of all lanes together should stay in one core's cache.
CPU_MOST_LANES = 64
ACCELERATOR_VALUES = 2**30  # All activations of all lanes together.
ACCELERATOR_MOST_LANES = 2048
UNLIMITED = np.int32(2**31 - 1)


class Options(TypedDict, total=False):
    """The keyword arguments of every attack call."""

    targets: Any
    bounds: Any
    levels: int | None
    confidence: Any
    mask: Any
    channel_axis: int | str | None
    key: jax.Array | None


class Task(NamedTuple):
    """The shapes that an attack is about to run on."""

    example: jax.ShapeDtypeStruct
    classes: int
    targeted: bool
    draws: int


class Attack(struct.PyTreeNode):
    """A pure function from a model and a batch to a `Result`. Its numbers are pytree leaves."""

    @property
    def norm(self) -> str:
        raise NotImplementedError

    def method(self, task: Task) -> engine.Method:
        """The search to run on this task. An attack with no parts to trace is its own."""
        assert isinstance(self, engine.Method)
        return self

    def __call__(self, model: Model, x: Any, labels: Any = None, **options: Unpack[Options]) -> Result:
        """Find the closest adversarial example for each row of `x`.

        Args:
            model: A callable from a batch to its logits.
            x: A batch of any rank.
            labels: The classes to leave. With neither these nor `targets`, the model's own predictions.
            **options: `targets`, the classes to reach. `bounds`, a pair (low, high) that broadcasts against one
                input: (0, 1) by default, or (0, 255) for uint8. `levels`, the number of evenly spaced values the
                result may take; integer input stays integer. `confidence`, the logit margin to reach. `mask`, true
                where `x` may change. `channel_axis`, along which values count once in L0. `key`, for randomness.
        """
        job, inputs = prepare(self, model, x, labels, options)
        count = len(inputs.x)
        if count == 0:
            return no_rows(job, inputs)
        size = -(-count // job.slots) * job.slots
        rows = start(job, padded(inputs, size), np.int32(count))
        result = finish(job, advance(job, rows, UNLIMITED), np.int32(count))
        result = result if size == count else jax.tree.map(lambda leaf: leaf[:count], result)
        return result.with_record(Record.of(self, job.setting.threat, inputs, job.setting.key))


def prepare(
    attack: Attack,
    model: Model,
    x: Any,
    labels: Any,
    options: Options,
    most_slots: Callable[[Classifier, int], int] = lambda classifier, count: count,
) -> tuple[engine.Job, Inputs]:
    """Check the shapes of a call and trace its functions. `most_slots` also gets the input count."""
    if unknown := set(options) - set(Options.__annotations__):
        raise TypeError(f"Unknown argument {min(unknown)!r}. An attack takes: {', '.join(Options.__annotations__)}.")
    targets, key = options.get("targets"), options.get("key")
    if labels is not None and targets is not None:
        raise ValueError("Give labels (the classes to leave) or targets (the classes to reach), not both.")
    x, targeted = as_batch(x), targets is not None
    axis = options.get("channel_axis", "auto")
    threat = describe_threat(x, options.get("bounds"), options.get("levels"), targeted, axis, attack.norm)
    example = jax.ShapeDtypeStruct(x.shape[1:], threat.model_dtype)
    classifier = Classifier.of(model, example)
    classes = targets if targeted else labels
    inputs = describe_inputs(
        x, classes, options.get("confidence", 0.0), options.get("mask"), threat, classifier.classes
    )
    method = attack.method(
        Task(
            jax.ShapeDtypeStruct(x.shape[1:], threat.work_dtype),
            classifier.classes,
            targeted,
            classifier.draws.per_pass,
        )
    )
    slots = max(1, min(_best_lanes(classifier) // method.lanes(classifier.classes), most_slots(classifier, len(x))))
    setting = Setting(classifier, threat, _as_key(key), attack.norm)
    return engine.Job(method, setting, trace_batch(model, slots + 1, example), slots), inputs


def padded(inputs: Inputs, size: int) -> Inputs:
    """`size` rows, the last one repeated as needed, with `x` in a dtype that JAX holds."""
    rows = np.minimum(np.arange(size), len(inputs.x) - 1)
    return inputs if size == len(inputs.x) else jax.tree.map(lambda leaf: leaf[rows], inputs)


def no_rows(job: engine.Job, inputs: Inputs) -> Result:
    threat = job.setting.threat
    floats, integers = jnp.zeros(0, threat.work_dtype), jnp.zeros(0, jnp.int32)
    x, success = jnp.asarray(inputs.x), jnp.zeros(0, bool)
    return Result(x, success, integers, floats, integers, floats, integers, integers, job.setting.norm, threat.targeted)


def on_cpu() -> bool:
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def _best_lanes(classifier: Classifier) -> int:
    if on_cpu():
        lanes = min(CPU_CACHE_VALUES // max(classifier.activations), CPU_MOST_LANES)
    else:
        lanes = min(ACCELERATOR_VALUES // sum(classifier.activations), ACCELERATOR_MOST_LANES)
    return 1 << max(lanes, 1).bit_length() - 1


def _as_key(key: Any) -> jax.Array:
    if key is None:
        return jax.random.key(0)
    if jax.dtypes.issubdtype(getattr(key, "dtype", int), jax.dtypes.prng_key) and key.shape == ():
        return key
    if np.shape(key) == (2,) and getattr(key, "dtype", None) == np.uint32:
        return jax.random.wrap_key_data(key)
    raise TypeError(f"key must be one JAX key, such as jax.random.key(0); got {key!r}.")


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    nested = jax.jit(function)
    # XLA leaves AVX-512 off unless asked, and takes such options only from the outermost jit.
    outermost = jax.jit(function, compiler_options={"xla_cpu_prefer_vector_width": 512})

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in [jax.lax.neg(np.int32(0)), *jax.tree.leaves(args)])
        return (nested if traced else outermost)(*args)

    return call


start, advance, _finish = _compiled(engine.start), _compiled(engine.advance), _compiled(engine.finish)


def finish(job: engine.Job, rows: engine.Row, count: Any) -> Result:
    # Without the method, all attacks in one norm share this program.
    return _finish(job.replace(method=None), rows._replace(state=None), count)
