"""A user's own norm, objective or method, traced at every call to be checked, share programs, and never be stale."""

import chex
import jax
import jax.numpy as jnp
from flax import struct

from cw_jax import norms
from cw_jax._jaxpr.tracing import Traced, trace
from cw_jax.core.arguments import require_count, require_like
from cw_jax.core.clean import Clean
from cw_jax.core.method import Method, Task
from cw_jax.core.problem import Probe, Problem, unchanged
from cw_jax.core.setting import Setting
from cw_jax.core.threat import Inputs
from cw_jax.norms import Norm
from cw_jax.objectives import Objective


class TracedNorm(Norm):
    """Takes a change of any shape with the right size, and gives the user's functions the shape of the input."""

    traced_distance: Traced
    traced_proximal: Traced
    traced_penalty: Traced
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    user_name: str = struct.field(pytree_node=False)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.user_name

    def distance(self, delta: jax.Array) -> jax.Array:
        return self.traced_distance(delta.reshape(self.shape)).astype(delta.dtype)

    def proximal(self, delta: jax.Array, weight: jax.Array) -> jax.Array:
        return self.traced_proximal(delta.reshape(self.shape), weight).reshape(delta.shape).astype(delta.dtype)

    def penalty(self, delta: jax.Array) -> jax.Array:
        return self.traced_penalty(delta.reshape(self.shape)).astype(delta.dtype)


def traced_norm(norm: Norm, example: jax.ShapeDtypeStruct) -> Norm:
    if norms.is_built_in(norm):
        return norm
    name, scalar = type(norm).__name__, jax.ShapeDtypeStruct((), example.dtype)
    distance = trace(norm.distance, example)
    require_like(f"{name}.distance must return one number", distance.output, scalar)
    proximal, penalty = trace(norm.proximal, example, scalar), trace(norm.penalty, example)
    require_like(f"{name}.proximal must return an array shaped like the input", proximal.output, example)
    require_like(f"{name}.penalty must return one number", penalty.output, scalar)
    return TracedNorm(distance, proximal, penalty, example.shape, norm.name)


def traced_objective(objective: Objective, task: Task) -> Traced:
    scalar = jax.ShapeDtypeStruct((), task.example.dtype)
    goal = task.goal.replace(label=task.label, confidence=scalar)
    traced = trace(objective, jax.ShapeDtypeStruct(task.output_shape, scalar.dtype), goal)
    require_like("An objective must return one number for one input's logits", traced.output, scalar)
    return traced


class TracedMethod(Method):
    traced_init: Traced
    traced_step: Traced
    traced_next_round: Traced
    lane_count: int = struct.field(pytree_node=False)

    def lanes(self) -> int:
        return self.lane_count

    def init(self, problem: Problem) -> chex.ArrayTree:
        return self.traced_init(problem)

    def step(self, problem: Problem, state: chex.ArrayTree) -> tuple[chex.ArrayTree, Probe, jax.Array]:
        return self.traced_step(problem, state)

    def next_round(self, problem: Problem, state: chex.ArrayTree, best: Probe) -> tuple[chex.ArrayTree, jax.Array]:
        return self.traced_next_round(problem, state, best)


def traced_method(method: Method, setting: Setting, norm: Norm, inputs: Inputs) -> Method:
    if type(method).__module__.startswith("cw_jax."):
        return method
    name, dtype = type(method).__name__, setting.threat.work_dtype
    row = jax.tree.map(lambda rows: jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype), inputs)
    point = jax.ShapeDtypeStruct(row.x.shape, dtype)
    row = row.replace(x=point, start=None if row.start is None else point)

    def example_arguments(setting: Setting, norm: Norm, row: Inputs) -> tuple[Problem, Probe]:
        clean = Clean.of(setting, row)
        return Problem(setting, norm, clean, jnp.int32(0)), unchanged(setting, clean)

    def checked(where: str, before: chex.ArrayTree, after: chex.ArrayTree, over: jax.Array) -> tuple:
        require_like(f"{name}.{where} must return a state like that of init", after, before)
        require_like(f"{name}.{where} must return one boolean last", over, jnp.zeros(()))
        return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, before), jnp.asarray(over, bool)

    def step(problem: Problem, state: chex.ArrayTree) -> tuple[chex.ArrayTree, Probe, jax.Array]:
        returned = method.step(problem, state)
        if not (isinstance(returned, tuple) and len(returned) == 3 and isinstance(returned[1], Probe)):
            raise TypeError(
                f"{name}.step must return the next state, a probe from the problem, and whether it is over."
            )
        if (count := returned[1].distance.size) > lanes:
            raise ValueError(f"{name}.step returns {count} probes, so its lanes() must return {count}; got {lanes}.")
        state, over = checked("step", state, returned[0], returned[2])
        return state, returned[1], over

    def next_round(problem: Problem, state: chex.ArrayTree, best: Probe) -> tuple:
        return checked("next_round", state, *method.next_round(problem, state, best))

    lanes = require_count(f"{name}.lanes()", method.lanes())
    problem, probe = jax.eval_shape(example_arguments, setting, norm, row)
    first = problem if row.start is None else problem.replace(start=probe)
    init = trace(lambda problem: jax.tree.map(_strongly_typed, method.init(problem)), first)
    return TracedMethod(init, trace(step, problem, init.output), trace(next_round, problem, init.output, probe), lanes)


def _strongly_typed(leaf: jax.Array) -> jax.Array:
    return jnp.asarray(leaf, jnp.result_type(leaf))
