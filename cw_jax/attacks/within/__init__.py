"""Any adversarial example inside a budget: an `allocation` of passes among trials of `ascent`."""

import chex
import jax
import jax.numpy as jnp

from cw_jax import norms
from cw_jax._jaxpr.context import is_traced
from cw_jax.attacks.flat import Flat, FlatProblem
from cw_jax.attacks.minimal import Minimal, Searching, checked_options
from cw_jax.attacks.minimal.descent import Descent
from cw_jax.attacks.minimal.settings import settings_for as minimal_settings
from cw_jax.attacks.within.allocation import Allocation
from cw_jax.attacks.within.ascent import Ascents
from cw_jax.attacks.within.ball import Ball
from cw_jax.attacks.within.settings import DEFAULT_PASSES, Settings, settings_for
from cw_jax.core.arguments import require_budget, require_whole_budget
from cw_jax.core.method import Method, Task
from cw_jax.core.problem import Probe, Problem
from cw_jax.execution.attack import Attack
from cw_jax.norms import Norm
from cw_jax.objectives import Objective


class Within(Searching):
    budget: float | jax.Array

    def __str__(self) -> str:
        return self.as_call("within", "?" if is_traced(self.budget) else f"{self.budget:.7g}")

    def method(self, task: Task) -> Method:
        threat = task.threat
        if threat.integer and norms.is_built_in(task.norm) and not (threat.table and threat.table.weighted):
            require_whole_budget(self.budget)
        # The ball has no projection onto a table's rows, and short trials say little about a whole map.
        has_rows = threat.table and (threat.table.discrete or threat.model_dtype != threat.work_dtype)
        if has_rows or task.goal.has_many_conditions:
            closest = Minimal(self.metric, self.passes, self.objective, self.restarts)
            return UntilInside(closest.search(task, minimal_settings(task), self.budget), Ball(self.budget))
        return UntilFooled(self.search(task, settings_for(task.norm), self.budget), Ball(self.budget))

    def descent(self, task: Task, settings: Settings) -> Descent:  # type: ignore[override]
        trials = Ascents.of(task, settings, self.objective, ball=Ball(self.budget))
        return Allocation.of(trials, self.steps(task), task)


class Budgeted(Flat):
    ball: Ball

    def sufficient_distance(self) -> float | jax.Array:
        return self.ball.budget


class UntilInside(Budgeted):
    """A search for the closest example, which ends once that is inside the ball."""

    def step(self, problem: Problem, state: chex.ArrayTree) -> tuple[chex.ArrayTree, Probe, jax.Array]:
        state, probe, due = super().step(problem, state)
        return state, probe, due | self._suffices(problem, probe)

    def next_round(self, problem: Problem, state: chex.ArrayTree, best: Probe) -> tuple[chex.ArrayTree, jax.Array]:
        state, over = super().next_round(problem, state, best)
        return state, over | self._suffices(problem, best)

    def _suffices(self, problem: Problem, probe: Probe) -> jax.Array:
        """A repair, onto the levels or on more draws, needs room to grow the change."""
        repaired = problem.setting.threat.intervals is not None or problem.setting.model.draws.random
        return norms.fits(probe.distance * (2 if repaired else 1), self.ball.budget)


class UntilFooled(Budgeted):
    """Counts only the successes inside the ball, and ends at the first."""

    is_final = is_uneven = True

    def step(self, problem: Problem, state: chex.ArrayTree) -> tuple[chex.ArrayTree, Probe, jax.Array]:
        state, probe, due = super().step(problem, state)
        flat = FlatProblem.of(problem)
        inside = self.ball.holds(flat, flat.flatten(probe.point))
        probe = probe._replace(distance=jnp.where(inside, probe.distance, jnp.inf))
        return state, probe, due | probe.met

    def next_round(self, problem: Problem, state: chex.ArrayTree, best: Probe) -> tuple[chex.ArrayTree, jax.Array]:
        state, over = super().next_round(problem, state, best)
        return state, over | best.met


def within(
    norm: str | Norm,
    budget: float,
    *,
    passes: int = DEFAULT_PASSES,
    objective: Objective | None = None,
    restarts: int = 1,
) -> Attack:
    """Any adversarial example inside a budget. The share of inputs that it does not fool is the robust accuracy.

    An input's search ends as soon as it is fooled, or is well out of reach. Those near the edge get the passes.

    Args:
        norm: "l2", "linf", "l1", "l0", or a `cw.Norm` of your own.
        budget: The largest distance allowed, in the input's units: 8 / 255 for images in [0, 1], or 8 for uint8.
        passes: The most for one input's search. A larger figure searches harder on every input.
        objective: As for `minimal`.
        restarts: Whole searches, each with its own noise, for the inputs not yet fooled.

    Returns:
        The attack. In its result, `success` means fooled inside the budget, and `distance` need not be the least.

    Example:
        >>> x = np.float32([[0.7, 0.3], [0.9, 0.1]])
        >>> cw.attacks.within("linf", 0.25)(lambda x: 2 * x, x).success.tolist()
        [True, False]
    """
    return Within(*checked_options(norm, passes, objective, restarts), require_budget(budget))
