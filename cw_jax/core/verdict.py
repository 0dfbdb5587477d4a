"""Judging the very arrays that the user gets back, on a second trace of the model that takes a real batch.

The batch also holds two far corners of the first input's box, and the first example once more. The corners expose a
model that mixes rows, and the copy one whose output depends on position or on chance.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from cw_jax import norms
from cw_jax._jaxpr.gradient_rules import Rules
from cw_jax._jaxpr.tracing import Traced
from cw_jax.core import history
from cw_jax.core.arithmetic import finite_part, ratio, select, take
from cw_jax.core.clean import Clean, as_given
from cw_jax.core.discretization import discretize, tried_start
from cw_jax.core.problem import Problem, unchanged
from cw_jax.core.result import Result, Status
from cw_jax.core.rows import Fault, Row, in_blocks
from cw_jax.core.setting import Setting
from cw_jax.models.judging import Outputs, fooled
from cw_jax.norms import Norm

EXTRA_ROWS = 3
# Between two programs a rounding can flip a quantised activation, so only a large difference is a fault.
PROGRAMS_DIFFER = 0.01
MISLEADING = 1.5  # A gradient that is wrong by this factor gives way to the substitutes.


class Judge(struct.PyTreeNode):
    setting: Setting
    norm: Norm
    batched: Traced  # The model on `slots + EXTRA_ROWS` inputs.
    lowers_radius: chex.Array
    budget: float | jax.Array | None
    is_final: bool = struct.field(pytree_node=False)  # The method has held its examples to the budget itself.
    repairs: bool = struct.field(pytree_node=False)


def finish(judge: Judge, rows: Row, count: jax.Array, slots: int) -> tuple[Result, jax.Array]:
    """Bring each best point onto the lattice if there is one, and judge it. Also returns each row's `Fault`."""
    setting, model = judge.setting, judge.setting.model

    def repair(row: Row) -> Row:
        rules = Rules(steps=_gradient_misled(row).astype(row.clean.x.dtype)) if model.steps else None
        problem = Problem(setting, judge.norm, row.clean, row.passes, rules, verdict_draws=True)
        best, passes = discretize(problem, row.best, judge.lowers_radius)
        best = select(best.met, best, unchanged(setting, row.clean))
        return row._replace(best=best, passes=row.passes + passes * model.draws.per_verdict)

    def inside_budget(row: Row) -> Row:
        if judge.budget is None:
            return row
        inside = norms.fits(row.best.distance, judge.budget)
        return row._replace(best=select(inside, row.best, unchanged(setting, row.clean)))

    def at_start(row: Row) -> Row:
        """Another tool's example need not clear our allowance for rounding."""
        problem = Problem(setting, judge.norm, row.clean, row.passes)
        probe = tried_start(problem)
        fools = model.draws.random | (probe.margin > 0) & (probe.margin >= row.clean.goal.confidence)
        return row._replace(best=probe._replace(distance=jnp.where(fools, problem.distance(probe.point), jnp.inf)))

    def judged(block: Row, real: jax.Array) -> tuple[Result, jax.Array]:
        def given(clean: Clean, point: jax.Array) -> jax.Array:
            return as_given(setting.threat, clean.given, point)

        x, first = setting.threat.returned(jax.vmap(given)(block.clean, block.best.point)), take(block, 0)
        points, (up, down) = x.astype(block.clean.x.dtype), _corners(Problem(setting, judge.norm, first.clean))
        up, down = given(first.clean, up), given(first.clean, down)
        # Padding repeats an input, and would hide the corners from a mean.
        points = jax.vmap(lambda real, point: jnp.where(real, point, up))(real, points)
        batch = jnp.concatenate([up[None], points, down[None], points[:1]])
        context = take(block.clean.context, np.array([0, *range(len(x)), 0, 0]))
        outputs = model.sample(judge.batched, batch, setting.draw_key(2**31 - 1), context, verdict=True)
        fault = Fault.UNREPEATABLE.value * _copy_differs(judge, first, outputs.logits)
        block = block._replace(fault=jnp.where(block.fault > 0, block.fault, fault))
        return jax.vmap(lambda *row: _verdict(judge, *row))(block, x, take(outputs, slice(1, -2)))

    def finish_block(block: Row, real: jax.Array) -> tuple[Result, jax.Array]:
        if judge.repairs:
            block = jax.vmap(repair)(block)
        result, fault = judged(block if judge.is_final else jax.vmap(inside_budget)(block), real)
        if block.clean.start is not None:
            other, _ = judged(jax.vmap(lambda row: inside_budget(at_start(row)))(block), real)
            result = jax.vmap(select)((other.distance < result.distance) & (fault == 0), other, result)
        if block.history is not None:
            result = result.replace(history=jax.vmap(history.ended)(block.history, result.passes, result.distance))
        return result, fault

    return in_blocks(finish_block, (rows, jnp.arange(len(rows.running)) < count), slots, count)


def _gradient_misled(row: Row) -> jax.Array:
    """Whether the true gradient promised far less, or far more, than the margin that the best point gained."""
    promised = jnp.sum(row.clean.gradient * (row.best.point - row.clean.x))
    gained = row.best.margin - row.clean.goal.margin(row.clean.logits)
    return (promised * MISLEADING < gained) | (promised > MISLEADING * gained)


def _corners(problem: Problem) -> tuple[jax.Array, jax.Array]:
    """Where the margin should be largest and smallest."""
    clean = problem.clean
    rising = jnp.where(clean.gradient == 0, clean.high - clean.x > clean.x - clean.low, clean.gradient > 0)
    up, down = jnp.where(rising, clean.high, clean.low), jnp.where(rising, clean.low, clean.high)
    # Two opposite corners would leave the mean of the batch where it is.
    down += (clean.x - down) / 4
    if problem.setting.threat.has_valid_rows:
        return clean.x + problem.changes.nearest(up - clean.x), clean.x + problem.changes.nearest(down - clean.x)
    return up, down


def _copy_differs(judge: Judge, first: Row, logits: jax.Array) -> jax.Array:
    if judge.setting.model.draws.random:
        return jnp.bool_(False)
    goal, original, copy = first.clean.goal, logits[1, 0], logits[-1, 0]
    allowance = Problem(judge.setting, judge.norm, first.clean).goal(original).confidence - goal.confidence
    return jnp.abs(goal.margin(original) - goal.margin(copy)) > allowance


def _verdict(judge: Judge, row: Row, x: jax.Array, outputs: Outputs) -> tuple[Result, jax.Array]:
    clean, best, draws = row.clean, row.best, judge.setting.model.draws
    problem, goal, holds = Problem(judge.setting, judge.norm, clean), clean.goal, fooled(outputs, clean.goal, draws)
    allowance = problem.goal(best.logits).confidence - goal.confidence
    tolerance = (
        PROGRAMS_DIFFER * (finite_part(clean.scale) + jnp.abs(best.margin) + _lead(best.logits)) + 10 * allowance
    )
    differs = jnp.abs(goal.margin(problem.effective(outputs)) - best.margin) > tolerance
    unrepeatable = (differs | best.met & ~holds) & (not draws.random)
    fault = jnp.where((row.fault == 0) & unrepeatable, Fault.UNREPEATABLE.value, row.fault).astype(jnp.int32)

    success, already = (fault == 0) & best.met & holds, unchanged(judge.setting, clean).met
    status = jnp.select(
        [success & already, success, fault > 0, ~row.finite],
        [Status.ALREADY.value, Status.FOUND.value, Status.INVALID.value, Status.NON_FINITE.value],
        Status.NOT_FOUND.value,
    )
    logits = jnp.where(success | ~best.met, outputs.logits.mean(0), clean.logits)
    gap, origin = goal.shortfall(clean.logits), clean.x if clean.given is None else clean.given
    change = judge.setting.threat.weighted(x.astype(origin.dtype) - origin)
    result = Result(
        x=x,
        success=success,
        status=status.astype(jnp.int32),
        distance=jnp.where(success, judge.norm.distance(change), jnp.inf),
        prediction=goal.prediction(logits),
        margin=jnp.nan_to_num(goal.margin(logits), nan=-jnp.inf, posinf=jnp.inf, neginf=-jnp.inf),
        label=goal.as_given(goal.label),
        passes=row.passes + draws.per_verdict,
        allowance=jnp.where(already, 0, finite_part(ratio(allowance, jnp.maximum(gap, 0) + allowance))),
        norm=judge.norm.name,
        targeted=goal.targeted,
    )
    return result, fault


def _lead(logits: jax.Array) -> jax.Array:
    """A scale for the logits that neither an offset nor masked classes distort."""
    return finite_part(jnp.minimum(jnp.abs(jnp.max(logits)), jnp.max(logits) - jnp.min(logits)))
