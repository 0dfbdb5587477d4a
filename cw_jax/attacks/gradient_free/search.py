"""A random search over blocks of features, which learns the margin's gradient from its own queries.

It minimises distance² + c·f, as the paper does, and c follows the boundary. Most queries move one block, which suits
trees and measures one part of the gradient. Others step along that gradient, which suits nets.
"""

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax.attacks.flat import FlatProblem
from cw_jax.attacks.gradient_free import settings
from cw_jax.attacks.gradient_free.moves import FINEST
from cw_jax.attacks.gradient_free.queries import with_next_query
from cw_jax.attacks.gradient_free.state import Change, Query, State
from cw_jax.core.arithmetic import finite_part, select
from cw_jax.core.method import Task
from cw_jax.core.problem import Probe, unchanged
from cw_jax.norms import BUDGET_SLACK, Linf

PENALTY_RANGE = 0.1, 1000.0
PENALTY_PASSES = 500, 10_000  # Outside these budgets, c moves no faster and no slower.
SCATTERING_PUSHES = 8  # With only labels, nothing else leads out of a local minimum.


class Search(struct.PyTreeNode):
    """For one input. It never runs the model: the caller tries the point from `ask`, and passes the probe to `tell`."""

    only_labels: bool = struct.field(pytree_node=False)
    budget: float | jax.Array | None  # A distance at which to stop.

    @classmethod
    def of(cls, task: Task, budget: float | jax.Array | None) -> "Search":
        return cls(task.model.feedback == "labels", budget)

    def start(self, problem: FlatProblem, best: Probe, passes: jax.Array | int) -> State:
        """From the closest success so far, or else the unchanged input, with `passes` queries to spend."""
        change, zeros = Change(best.point - problem.x, best.shortfall, best.distance), jnp.zeros_like(problem.x)
        return State(
            query=Query(best.point, jnp.bool_(False)),
            current=change._replace(distance=finite_part(best.distance)),
            best=change,
            gradient=zeros,
            age=zeros,
            penalty=jnp.ones((), zeros.dtype),
            stride=jnp.full((), 0.1, zeros.dtype),
            stalled=jnp.int32(0),
            spent=jnp.int32(0),
            passes=jnp.asarray(passes, jnp.int32),
        )

    def ask(self, problem: FlatProblem, state: State) -> jax.Array:
        return state.query.point

    def tell(self, problem: FlatProblem, state: State, probe: Probe) -> State:
        delta, current, best = probe.point - problem.x, state.current, state.best
        tried = Change(delta, jnp.where(probe.finite, probe.shortfall, jnp.inf), problem.norm.distance(delta))
        # Kaczmarz's method: the least correction to the gradient that explains the margin measured.
        move = delta - current.delta
        surprise = current.shortfall - tried.shortfall - jnp.sum(state.gradient * move)
        gradient = state.gradient + settings.LEARNING_RATE * finite_part(surprise / jnp.sum(move**2)) * move

        closer = probe.distance < best.distance
        current = select(closer | probe.met & (state.stalled < 0) | _accepts(problem, state, tried), tried, current)
        rate = settings.PENALTY_TRAVEL / jnp.clip(state.passes, *PENALTY_PASSES).astype(delta.dtype)
        rate *= jnp.where(current.shortfall < 0, -1, state.found).astype(delta.dtype)
        gained = finite_part(jnp.log(best.distance / jnp.minimum(probe.distance, best.distance)))
        stride = jnp.where(state.found, state.stride * (1 - 1 / settings.MEMORY), state.stride) + gained
        state = state._replace(
            current=current,
            best=select(closer, tried, best),
            gradient=gradient,
            penalty=jnp.clip(state.penalty * jnp.exp(rate), *PENALTY_RANGE),
            stride=jnp.clip(stride, FINEST, 1),
            stalled=jnp.where(closer | ~state.found, 0, state.stalled + 1),
            spent=state.spent + 1,
        )
        return with_next_query(problem, self._restarted_if_stalled(problem, state), self.only_labels)

    def is_over(self, problem: FlatProblem, state: State) -> jax.Array:
        distance = state.best.distance
        over = (state.spent >= state.passes) | (distance <= problem.norm.counts_pixels)
        if self.budget is None:
            return over
        whole_steps = problem.setting.threat.intervals is not None or problem.norm.counts_pixels
        inside = distance <= self.budget * (1 + BUDGET_SLACK if whole_steps else 1 - 2 * settings.CLEARANCE)
        soonest = state.spent * (distance / self.budget) ** (1 / settings.FASTEST_FALL)
        return over | inside | state.found & (state.spent >= settings.LEAST_QUERIES) & (soonest > state.passes)

    def _restarted_if_stalled(self, problem: FlatProblem, state: State) -> State:
        # With labels the search only descends, and in L0 it has no sizes to refine. Either makes it stall sooner.
        patience = settings.PATIENCE / (20 if self.only_labels else 1) / (5 if problem.norm.counts_pixels else 1)
        restarted = state._replace(current=state.best, stalled=jnp.int32(-SCATTERING_PUSHES * self.only_labels))
        return select(state.stalled > patience * jnp.sum(state.best.delta != 0), restarted, state)


def _accepts(problem: FlatProblem, state: State, tried: Change) -> jax.Array:
    gap, best = unchanged(problem.setting, problem.clean).shortfall, state.best

    def objective(change: Change) -> jax.Array:
        return (gap - best.shortfall) * (change.distance / best.distance) ** 2 / 2 + state.penalty * change.shortfall

    # In L∞, pushes climb the margin at one radius, and that is lowered whatever it costs.
    better = (objective(tried) <= objective(state.current)) | state.query.resizes & isinstance(problem.norm, Linf)
    limit = jnp.maximum(settings.DETOUR * best.distance + problem.norm.counts_pixels, state.current.distance)
    # On a plateau, the distance alone would lead back to the input.
    return better & (~state.found | (tried.shortfall < gap) & (tried.distance <= limit))
