"""One call of an attack, with its shapes checked and its functions traced."""

from typing import Any, ClassVar, NamedTuple, Protocol, TypedDict

import chex
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from cw_jax import goals, norms
from cw_jax._jaxpr import analysis, context
from cw_jax.core.arguments import on_host
from cw_jax.core.arithmetic import take
from cw_jax.core.features import Groups
from cw_jax.core.history import MARKS, History
from cw_jax.core.method import Method, Task
from cw_jax.core.record import BLACK_BOX, Record, describe, versions
from cw_jax.core.result import FIELDS, Result
from cw_jax.core.setting import Setting
from cw_jax.core.threat import Bounds, Inputs, as_array, as_batch, describe_inputs, describe_threat, find_channel_axis
from cw_jax.core.user_parts import traced_method, traced_norm
from cw_jax.core.verdict import EXTRA_ROWS, Judge
from cw_jax.execution import memory
from cw_jax.execution.layout import AnyMesh, first_device
from cw_jax.goals import Goal, GoalLike
from cw_jax.models.batch import Model, key_shape, trace_batch
from cw_jax.models.black_box import prepared
from cw_jax.models.classifier import Classifier
from cw_jax.models.frameworks import as_function
from cw_jax.norms import Norm


class Options(TypedDict, total=False):
    """The keyword arguments of every attack call."""

    targets: ArrayLike | None
    bounds: Bounds | None
    levels: ArrayLike | None
    one_hot: Groups | None
    weights: ArrayLike | None
    goal: GoalLike | None
    context: Any
    start: ArrayLike | Result | None
    history: bool
    confidence: ArrayLike
    mask: ArrayLike | None
    channel_axis: int | str | None
    key: jax.Array | None
    mesh: AnyMesh | None


class Settings(Protocol):
    """What a call needs of an attack."""

    takes_start: ClassVar[bool]

    @property
    def norm(self) -> str | Norm: ...

    def method(self, task: Task) -> Method: ...

    def most_passes(self) -> int | None: ...

    def advice(self) -> str: ...


class Call(NamedTuple):
    attack: Settings
    model: Model
    norm: Norm
    method: Method
    setting: Setting
    inputs: Inputs
    channel_axis: int | None
    mesh: AnyMesh | None
    keeps_history: bool

    @classmethod
    def of(
        cls, attack: Settings, model: Model, values: ArrayLike, labels: ArrayLike | None, options: Options
    ) -> "Call":
        if unknown := set(options) - set(names := Options.__annotations__):
            raise TypeError(f"Unknown argument {min(unknown)!r}. An attack takes: {', '.join(names)}.")
        targets, mesh = options.get("targets"), options.get("mesh")
        if labels is not None and targets is not None:
            raise ValueError("Give labels (the classes to leave) or targets (the classes to reach), not both.")
        if not isinstance(mesh, AnyMesh | None):
            raise TypeError(f'mesh must be a mesh, such as jax.make_mesh((jax.device_count(),), ("d",)); got {mesh!r}.')
        if not hasattr(attack, "norm"):
            raise TypeError(f'{type(attack).__name__} needs a norm, such as norm = "l2".')
        x, norm, start = as_batch(values), norms.resolve(attack.norm), options.get("start")
        if start is not None and not attack.takes_start:
            raise ValueError(f"{type(attack).__name__} always begins at the input, so it takes no start.")
        if norm.counts_pixels and options.get("weights") is not None:
            raise ValueError("L0 counts the features that change, by however much, so it takes no weights.")
        wanted = labels if targets is None else targets
        wanted = None if wanted is None else as_array(wanted)
        goal = goals.resolve(options.get("goal"), targets is not None).expecting(
            x.shape, getattr(wanted, "shape", None)
        )
        rules = (options.get(name) for name in ("bounds", "levels", "one_hot", "weights"))
        threat = describe_threat(x, *rules, goal)  # type: ignore[arg-type, call-arg]
        axis = find_channel_axis(options.get("channel_axis", "auto"), x.shape, needed=norm.counts_pixels)
        confidence, start = options.get("confidence", 0.0), start.x if isinstance(start, Result) else start
        inputs = describe_inputs(x, confidence, options.get("mask"), options.get("context"), start, threat)

        model = prepared(as_function(model), x, inputs.mask, threat)
        with memory.on_one_input():
            classifier = Classifier.of(model, threat.example, threat.sample(x, inputs.context), goal)
        if classifier.feedback == "labels" and not context.is_traced(confidence) and np.any(confidence):
            raise ValueError("confidence is a margin between scores, and this black box gives only labels.")
        if classifier.feedback == "labels" and type(goal) is not Goal:
            raise ValueError(f"The goal {goal} needs scores, and this black box gives only labels.")
        if wanted is not None:
            inputs = inputs.replace(label=goal.read_labels(wanted, len(x), classifier.output_shape))
        output = jax.ShapeDtypeStruct(classifier.single.output.logits.shape[1:], threat.work_dtype)
        threat = threat.replace(goal=goal.fitted(output, _row_shape(inputs.label)))

        setting = Setting(classifier, threat, _as_key(options.get("key")), first_device(mesh).platform)
        example = _row_shape(x, threat.work_dtype)
        norm, label = traced_norm(norm.with_channel_axis(axis), example), _label_shape(setting, inputs)
        method = traced_method(attack.method(Task(example, norm, classifier, label, threat)), setting, norm, inputs)
        return cls(attack, model, norm, method, setting, inputs, axis, mesh, bool(options.get("history")))

    @classmethod
    def on_host(
        cls, attack: Settings, model: Model, x: ArrayLike, labels: ArrayLike | None, options: Options
    ) -> "Call":
        """The same, with the data in NumPy arrays."""
        moved = {name: on_host(value) for name, value in options.items() if name not in ("key", "mesh", "goal")}
        return cls.of(attack, model, on_host(x), on_host(labels), options | moved)  # type: ignore[arg-type]

    def rows(self, index: np.ndarray | slice) -> Inputs:
        """These inputs as the engine takes them."""
        inputs = take(self.inputs, index)
        x, start = jax.tree.map(lambda rows: rows.astype(self.setting.threat.work_dtype), (inputs.x, inputs.start))
        return inputs.replace(x=x, start=start)

    def judge(self, slots: int) -> Judge:
        classifier, threat = self.setting.model, self.setting.threat

        def traced(count: int, for_search: bool) -> chex.ArrayTree:
            sample = threat.sample(self.inputs.x, self.inputs.context)
            return trace_batch(self.model, count, threat.example, sample, threat.goal, for_search=for_search)

        batched = traced(slots + EXTRA_ROWS, False)
        # Constants may depend on the size of the batch, so only a second trace of one size is proof.
        if not (
            analysis.same_numbers(classifier.single, batched)
            or analysis.same_numbers(classifier.single, traced(1, True))
        ):
            raise ValueError(
                "The model draws new random numbers outside JAX each time it is called, and a compiled attack would "
                "see only one draw. Switch that off, or draw them from a key and wrap the model in cw.models.eot."
            )
        lowers_radius = self.method.lowers_radius and classifier.feedback == "gradients" and not classifier.draws.random
        # The closest of many noisy tries is partly luck, which a repair on more draws takes out.
        repairs = (threat.intervals is not None or classifier.draws.random) and not self.method.is_final
        repairs |= threat.has_valid_rows and classifier.feedback == "gradients"
        budget, is_final = self.method.sufficient_distance(), self.method.is_final
        return Judge(self.setting, self.norm, batched, np.bool_(lowers_radius), budget, is_final, repairs)

    def record(self, rows: np.ndarray | slice = slice(None)) -> Record:
        threat, table = self.setting.threat, self.setting.threat.table
        inputs = take(Inputs(None, None, self.inputs.confidence, self.inputs.mask), rows)
        levels = None if threat.intervals is None else threat.intervals + 1
        levels = (table.intervals + 1) * (table.intervals > 0) if table and table.discrete else levels
        feedback = self.setting.model.feedback
        substitutions = self.setting.model.single.program.substitutions + self.method.substitutions()
        return Record(
            attack=describe(self.attack),
            low=threat.low,
            high=threat.high,
            levels=levels,
            confidence=inputs.confidence,
            mask=inputs.mask,
            channel_axis=None if self.channel_axis is None else self.channel_axis + 1,
            key=jax.random.key_data(self.setting.key),
            versions=versions(),
            device=first_device(self.mesh).device_kind,
            precision=str(self.setting.model.precision),
            substitutions=", ".join(substitutions) if feedback == "gradients" else BLACK_BOX + feedback,
            framework=self.setting.model.framework,
            advice=self.attack.advice(),
            goal="" if type(threat.goal) is Goal else str(threat.goal),
            weights=table.weights if table and table.weighted else None,
            one_hot=table.group if table and table.groups else None,
        )

    def blank(self, count: int) -> Result:
        """A result of zeros, with no `x`."""
        threat, label = self.setting.threat, _label_shape(self.setting, self.inputs)
        dtypes = {"success": bool} | dict.fromkeys(("distance", "margin", "allowance"), threat.work_dtype)
        columns: dict[str, Any] = {name: np.zeros(count, dtypes.get(name, np.int32)) for name in FIELDS} | {"x": None}
        for name, row in (("label", label), ("prediction", _prediction_shape(self.setting))):
            columns[name] = np.zeros((count, *row.shape), row.dtype)
        if self.keeps_history:
            columns["history"] = History(
                *(np.zeros((count, len(MARKS)), kind) for kind in (np.int32, threat.work_dtype))
            )
        return Result(**columns, norm=self.norm.name, targeted=threat.goal.targeted)


def _row_shape(rows: chex.Array | None, dtype: np.dtype | None = None) -> Any:
    return None if rows is None else jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype if dtype is None else dtype)


def _prediction_shape(setting: Setting) -> jax.ShapeDtypeStruct:
    logits = jax.ShapeDtypeStruct(setting.model.output_shape, setting.threat.work_dtype)
    shape = jax.eval_shape(lambda logits: setting.threat.goal.prediction(logits), logits)
    return jax.ShapeDtypeStruct(shape.shape, shape.dtype)


def _label_shape(setting: Setting, inputs: Inputs) -> jax.ShapeDtypeStruct:
    return _prediction_shape(setting) if inputs.label is None else _row_shape(inputs.label)


def with_originals(x: chex.Array, result: Result) -> Result:
    """The result with the user's own values, in their own dtype, wherever the attack changed nothing."""
    xp = jnp if context.is_traced((x, result)) or isinstance(x, jax.Array) else np
    found = xp.asarray(result.x)
    with np.errstate(over="ignore"):
        changed = xp.asarray(result.success).reshape(-1, *[1] * (x.ndim - 1)) & (found != x.astype(found.dtype))
    return result.replace(x=xp.where(changed, found, x))


def _as_key(key: chex.Array | None) -> jax.Array:
    if key is None:
        # The same as jax.random.key(0), which would compile a program.
        return jax.random.wrap_key_data(jax.device_put(np.zeros(key_shape().shape, np.uint32)))
    if jax.dtypes.issubdtype(getattr(key, "dtype", int), jax.dtypes.prng_key) and key.shape == ():
        return key
    if np.shape(key) == (2,) and getattr(key, "dtype", None) == np.uint32:
        return jax.random.wrap_key_data(key)
    raise TypeError(f"key must be one JAX key, such as jax.random.key(0); got {key!r}.")
