"""The call that every attack takes, and its path into the engine."""

import math
from typing import Any, NamedTuple, TypedDict, Unpack

import jax
import numpy as np
from flax import struct

from cw_jax.core import engine
from cw_jax.core.layout import Layout
from cw_jax.core.problem import Setting
from cw_jax.core.record import Record
from cw_jax.core.result import Result
from cw_jax.core.threat import Inputs, as_batch, describe_inputs, describe_threat
from cw_jax.execution import programs, threads
from cw_jax.execution.chunking import Chunking
from cw_jax.models.classifier import Classifier, Model, trace_batch


class Options(TypedDict, total=False):
    """The keyword arguments of every attack call."""

    targets: Any
    bounds: Any
    levels: int | None
    confidence: Any
    mask: Any
    channel_axis: int | str | None
    key: jax.Array | None
    mesh: Any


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
                `mesh`, the devices to spread the lanes over.
        """
        call, mesh = Call.of(self, model, x, labels, options), options.get("mesh")
        if len(call.inputs.x) == 0:
            return jax.device_put(call.no_rows()).with_record(call.record())
        chunking = call.chunking(mesh)
        threaded = chunking.workers > 1 and programs.movable((call.method, call.setting, call.inputs))
        result = _on_each_core(call, chunking) if threaded else _at_once(call, call.layout(mesh))
        return result.with_record(call.record())


class Call(NamedTuple):
    """A call of an attack, with its shapes checked and its functions traced."""

    attack: Attack
    model: Model
    method: engine.Method
    setting: Setting
    inputs: Inputs

    @classmethod
    def of(cls, attack: Attack, model: Model, x: Any, labels: Any, options: Options) -> "Call":
        if unknown := set(options) - set(names := Options.__annotations__):
            raise TypeError(f"Unknown argument {min(unknown)!r}. An attack takes: {', '.join(names)}.")
        targets, key = options.get("targets"), options.get("key")
        if labels is not None and targets is not None:
            raise ValueError("Give labels (the classes to leave) or targets (the classes to reach), not both.")
        x, targeted = as_batch(x), targets is not None
        axis, confidence = options.get("channel_axis", "auto"), options.get("confidence", 0.0)
        threat = describe_threat(x, options.get("bounds"), options.get("levels"), targeted, axis, attack.norm)
        classifier = Classifier.of(model, threat.example)
        classes = targets if targeted else labels
        inputs = describe_inputs(x, classes, confidence, options.get("mask"), threat, classifier.classes)
        example = jax.ShapeDtypeStruct(x.shape[1:], threat.work_dtype)
        method = attack.method(Task(example, classifier.classes, targeted, classifier.draws.per_pass))
        return cls(attack, model, method, Setting(classifier, threat, _as_key(key), attack.norm), inputs)

    @classmethod
    def on_host(cls, attack: Attack, model: Model, x: Any, labels: Any, options: Options) -> "Call":
        """The same, with the data in NumPy arrays."""
        moved: Any = {name: jax.device_get(value) for name, value in options.items() if name not in ("key", "mesh")}
        return cls.of(attack, model, jax.device_get(x), jax.device_get(labels), options | moved)

    @property
    def lanes(self) -> int:
        return self.method.lanes(self.setting.model.classes)

    def layout(self, mesh: Any) -> Layout:
        return Layout.fit(self.setting.model, self.lanes, self.method.maps_lanes, len(self.inputs.x), mesh)

    def chunking(self, mesh: Any, limit: int | None = None) -> Chunking:
        return Chunking.fit(self.setting.replace(layout=self.layout(mesh)), self.lanes, len(self.inputs.x), limit)

    def job(self, layout: Layout) -> engine.Job:
        verifier = trace_batch(self.model, layout.slots + 1, self.setting.threat.example)
        return engine.Job(self.method, self.setting.replace(layout=layout), verifier)

    def record(self, rows: Any = None) -> Record:
        inputs = self.inputs.replace(x=None)
        inputs = inputs if rows is None else jax.tree.map(lambda leaf: leaf[rows], inputs)
        return Record.of(self.attack, self.setting.threat, inputs, self.setting.key)

    def no_rows(self) -> Result:
        threat = self.setting.threat
        x, success = np.zeros((0, *threat.example.shape), threat.dtype), np.zeros(0, bool)
        floats, integers = np.zeros(0, threat.work_dtype), np.zeros(0, np.int32)
        return Result(
            x, success, integers, floats, integers, floats, integers, integers, self.attack.norm, threat.targeted
        )


def _at_once(call: Call, layout: Layout) -> Result:
    count = len(call.inputs.x)
    job, deal = call.job(layout), layout.deal(count, math.ceil(count / layout.shards / layout.slots) * layout.slots)
    inputs = deal.spread(call.inputs)
    programs.prepare(job, inputs, deal.counts)
    return deal.collect(programs.solve(job, inputs, deal.counts))


def _on_each_core(call: Call, chunking: Chunking) -> Result:
    job, inputs = call.job(chunking.layout), jax.device_get(call.inputs)
    chunks = chunking.split(np.arange(len(inputs.x)))

    def solve(chunk: np.ndarray) -> Result:
        deal, held = chunking.take(inputs, chunk)
        return deal.collect(jax.device_get(programs.solve(job, held, deal.counts)))

    pool, (deal, held) = threads.pool(chunking.workers), chunking.take(inputs, chunks[0])
    try:
        pool.submit(programs.prepare, job, held, deal.counts).result()
        return jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts), *pool.map(solve, chunks)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # So that Ctrl-C answers at once.


def _as_key(key: Any) -> jax.Array:
    if key is None:
        return jax.random.key(0)
    if jax.dtypes.issubdtype(getattr(key, "dtype", int), jax.dtypes.prng_key) and key.shape == ():
        return key
    if np.shape(key) == (2,) and getattr(key, "dtype", None) == np.uint32:
        return jax.random.wrap_key_data(key)
    raise TypeError(f"key must be one JAX key, such as jax.random.key(0); got {key!r}.")
