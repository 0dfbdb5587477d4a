"""An attack that uses no gradient. Where it beats one that does, the gradients mislead."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cw_jax.core.method import Method, Task
from cw_jax.core.problem import Probe, Problem
from cw_jax.execution.attack import Attack
from cw_jax.norms import Norm

HALVINGS = 10
GUIDED_RAYS = 3


class Ray(NamedTuple):
    guides: jax.Array
    number: jax.Array
    direction: jax.Array
    failed: jax.Array
    reached: jax.Array
    step: jax.Array


class LineSearch(Attack, Method):
    """Bisects along rays from the input: through the nearest `guides` of other classes, and then random ones."""

    guides: jax.Array
    classes: jax.Array
    reach: float  # How far along a guided ray to start, where 1 is the guide itself.
    random_rays: int
    norm: Norm

    def method(self, task: Task) -> Method:
        return self.replace(norm=task.norm, guides=task.threat.weighted(self.guides))

    def init(self, problem: Problem) -> Ray:
        apart = jnp.sum((self.guides - problem.x).reshape(len(self.guides), -1) ** 2, 1)
        alike = jnp.all((self.classes == problem.clean.goal.label).reshape(len(self.classes), -1), 1)
        apart = jnp.where(alike | (apart == 0), jnp.inf, apart)
        return self._begin(problem, jnp.resize(jnp.argsort(apart), (GUIDED_RAYS,)), jnp.int32(0))

    def step(self, problem: Problem, state: Ray) -> tuple[Ray, Probe, jax.Array]:
        along = jnp.where(state.step == 0, state.reached, (state.failed + state.reached) / 2)
        probe = problem.attempt(problem.x + along * state.direction)
        failed, reached = jnp.where(probe.met, state.failed, along), jnp.where(probe.met, along, state.reached)
        state = state._replace(failed=failed, reached=reached, step=state.step + 1)
        return state, probe, (state.step > HALVINGS) | (failed == reached)

    def next_round(self, problem: Problem, state: Ray, best: Probe) -> tuple[Ray, jax.Array]:
        return self._begin(problem, state.guides, state.number + 1), state.number + 1 >= GUIDED_RAYS + self.random_rays

    def _begin(self, problem: Problem, guides: jax.Array, number: jax.Array) -> Ray:
        x = problem.x
        guided = self.reach * (self.guides[guides[jnp.minimum(number, GUIDED_RAYS - 1)]] - x)
        signs = jax.random.rademacher(problem.noise_key(number), x.shape, x.dtype)
        direction = jnp.where(number < GUIDED_RAYS, guided, signs * (problem.high - problem.low))
        return Ray(
            guides, number, direction.astype(x.dtype), jnp.zeros((), x.dtype), jnp.ones((), x.dtype), jnp.int32(0)
        )
