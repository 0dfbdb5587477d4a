"""The one loop that every attack runs on.

A method is written for one input. The engine vmaps it over a fixed number of slots, so the model is called once per
step on all lanes, keeps each input's closest success, and hands the slot of a finished input to a waiting one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from cw_jax._jaxpr import cpu
from cw_jax._jaxpr.tracing import Traced
from cw_jax.core import lattice
from cw_jax.core.problem import Clean, Probe, Problem, Setting, closest, select
from cw_jax.core.result import Result, Status
from cw_jax.core.threat import Inputs
from cw_jax.models.classifier import sample
from cw_jax.models.judging import Outputs, fooled

SLOTS = "cw_slots"


class Method(struct.PyTreeNode):
    """A search on one input, as a state machine."""

    maps_lanes = False  # Whether `step` goes through `Layout.map_lanes`, so that devices can share one input.

    def lanes(self, classes: int) -> int:
        """Model passes per step."""
        return 1

    def init_passes(self) -> int:
        return 0

    def init(self, problem: Problem) -> Any:
        raise NotImplementedError

    def step(self, problem: Problem, state: Any) -> tuple[Any, Probe, jax.Array]:
        """Try one point per lane. Returns the next state, the probes, and whether it is time to `regroup`."""
        raise NotImplementedError

    def regroup(self, problem: Problem, state: Any, best: Probe) -> tuple[Any, jax.Array]:
        """Work between rounds, which most steps skip. Returns the next state and whether the search is over."""
        return state, jnp.bool_(True)


def where_needed(needed: jax.Array, update: Callable[[Any], Any], state: Any) -> Any:
    """For `Method.step`: `update(state)` if `needed`, else `state`. It costs nothing when no slot needs it."""
    anywhere = jax.lax.psum(needed.astype(jnp.int32), SLOTS) > 0
    return jax.lax.cond(anywhere, lambda state: select(needed, update(state), state), lambda state: state, state)


class Job(struct.PyTreeNode):
    """Everything but the inputs. `verifier` is the user's model on a batch of `slots + 1`."""

    method: Method
    setting: Setting
    verifier: Traced

    @property
    def slots(self) -> int:
        return self.setting.layout.slots


class Row(NamedTuple):
    """The progress of one input. The functions below take and return a multiple of `slots` of them."""

    clean: Clean
    state: Any
    best: Probe
    passes: jax.Array
    running: jax.Array
    valid: jax.Array
    finite: jax.Array


def pose(job: Job, inputs: Inputs, count: jax.Array) -> Row:
    """Make the clean pass, which needs no method. Rows from `count` on are padding, and never run."""
    threat, draws = job.setting.threat, job.setting.model.draws

    def pose_row(given: Inputs, real: jax.Array) -> Row:
        problem = Problem.pose(job.setting, given)
        clean, goal = problem.clean, problem.clean.goal
        best = problem.judge(clean.x, clean.logits)
        valid = real & ~threat.outside(clean.x).any() & (goal.label >= 0) & (goal.label < len(clean.logits))
        valid &= (goal.confidence >= 0) & jnp.isfinite(goal.confidence)
        if threat.intervals is not None:
            valid &= ~threat.off_lattice(clean.x).any()
            if threat.dtype != threat.model_dtype:
                valid &= jnp.all((threat.high - threat.low) % threat.intervals == 0)
        finite = best.finite & clean.finite_gradient
        passes = jnp.int32(draws.per_pass * draws.repeats)
        return Row(clean, None, best, passes, valid & ~best.met, valid, finite)

    return _in_blocks(jax.vmap(pose_row), (inputs, jnp.arange(len(inputs.x)) < count), job.slots, count)


def begin(job: Job, rows: Row, count: jax.Array) -> tuple[Any, jax.Array]:
    """The rows' first `state`, and their `passes` once they have it."""
    state = _in_blocks(
        jax.vmap(lambda clean: job.method.init(Problem(job.setting, clean))), (rows.clean,), job.slots, count
    )
    return state, rows.passes + job.setting.model.draws.per_pass * job.method.init_passes()


def advance(job: Job, rows: Row, steps: jax.Array) -> Row:
    """Run at most `steps` steps, or until every row has finished."""

    def run_block(block: Row, left: jax.Array, refill_at: jax.Array | int) -> tuple[Row, jax.Array]:
        return jax.lax.while_loop(
            lambda carry: (carry[0].running.sum() > refill_at) & (carry[1] > 0),
            lambda carry: (cpu.tuned(lambda: _step(job, carry[0])), carry[1] - 1),
            (block, left),
        )

    def refill_and_run(carry: tuple[Row, jax.Array]) -> tuple[Row, jax.Array]:
        rows, left = carry
        chosen = jnp.argsort(~rows.running, stable=True)[: job.slots]
        refill_at = jnp.where(rows.running.sum() > job.slots, job.slots - max(1, job.slots // 16), 0)
        block, left = run_block(jax.tree.map(lambda leaf: leaf[chosen], rows), left, refill_at)
        return jax.tree.map(lambda leaf, part: leaf.at[chosen].set(part, unique_indices=True), rows, block), left

    if len(rows.running) == job.slots:
        return run_block(rows, steps, 0)[0]
    return jax.lax.while_loop(lambda carry: carry[0].running.any() & (carry[1] > 0), refill_and_run, (rows, steps))[0]


def finish(job: Job, rows: Row, count: jax.Array) -> Result:
    """Bring each best point onto the lattice if there is one, and check it on the user's own model."""
    threat, draws = job.setting.threat, job.setting.model.draws

    def repair(row: Row) -> Row:
        problem = Problem(job.setting.replace(model=job.setting.model.replace(thorough=True)), row.clean, row.passes)
        best, passes = lattice.round_and_repair(problem, row.best)
        best = select(best.met, best, problem.judge(row.clean.x, row.clean.logits))
        return row._replace(best=best, passes=row.passes + passes * draws.per_pass * draws.repeats)

    def finish_block(block: Row) -> Result:
        # The closest of many noisy tries is partly luck, which a repair on more draws takes out.
        if threat.intervals is not None or draws.random:
            block = jax.vmap(repair)(block)
        # One row unlike the others exposes a model that mixes the rows of a batch, even a batch of one.
        x, low, high = block.clean.x[0], block.clean.low[0], block.clean.high[0]
        stranger = (x + jnp.where(x - low > high - x, low, high)) / 2
        batch = jnp.concatenate([block.best.point, stranger[None]])
        batch, key = jnp.where(jnp.isfinite(batch), batch, 0), job.setting.draw_key(2**31 - 1)
        outputs = jax.tree.map(lambda leaf: leaf[:-1], sample(job.verifier, batch, key, draws, draws.repeats))
        return jax.vmap(lambda row, outputs: _verdict(job.setting, row, outputs))(block, outputs)

    return _in_blocks(finish_block, (rows,), job.slots, count)


def _step(job: Job, block: Row) -> Row:
    model = job.setting.model

    def step(row: Row) -> tuple[Row, jax.Array]:
        state, probes, due = job.method.step(Problem(job.setting, row.clean, row.passes), row.state)
        candidate = closest(probes)
        row = row._replace(
            state=state,
            best=select(row.running & (candidate.distance < row.best.distance), candidate, row.best),
            passes=row.passes + row.running * job.method.lanes(model.classes) * model.draws.per_pass,
            finite=row.finite & (probes.finite.all() | ~row.running),
        )
        return row, due & row.running

    def regroup(row: Row, due: jax.Array) -> tuple[Any, jax.Array]:
        state, over = job.method.regroup(Problem(job.setting, row.clean), row.state, row.best)
        return select(due, state, row.state), row.running & ~(due & over)

    block, due = jax.vmap(step, axis_name=SLOTS)(block)
    state, running = jax.lax.cond(
        due.any(), lambda: jax.vmap(regroup)(block, due), lambda: (block.state, block.running)
    )
    return block._replace(state=state, running=running)


def _verdict(setting: Setting, row: Row, outputs: Outputs) -> Result:
    clean, best, draws, logits = row.clean, row.best, setting.model.draws, outputs.logits.mean(0)
    success = row.valid & best.met & fooled(outputs, clean.goal, draws)
    scale = jnp.max(best.logits) - best.logits[clean.typical_class] + jnp.abs(best.margin)
    tolerance = 0.01 * scale + 10 * Problem(setting, clean).allowance(best.logits)
    differs = (jnp.abs(clean.goal.margin(logits) - best.margin) > tolerance) & (not setting.model.defended)
    inconsistent = differs & ~best.met | best.met & (not draws.random)
    status = jnp.select(
        [success & (best.distance == 0), success, ~row.valid | inconsistent, ~row.finite],
        [Status.ALREADY.value, Status.FOUND.value, Status.INVALID.value, Status.NON_FINITE.value],
        Status.NOT_FOUND.value,
    )
    logits = jnp.where(success | ~best.met, logits, clean.logits)
    return Result(
        x=jnp.where(success & (best.point != clean.x), best.point, clean.x).astype(setting.threat.dtype),
        success=success,
        status=status.astype(jnp.int32),
        distance=jnp.where(success, best.distance, jnp.inf),
        prediction=jnp.argmax(logits).astype(jnp.int32),
        margin=jnp.nan_to_num(clean.goal.margin(logits), nan=-jnp.inf, posinf=jnp.inf, neginf=-jnp.inf),
        label=clean.goal.label,
        passes=row.passes + draws.per_pass * draws.repeats,
        norm=setting.norm,
        targeted=setting.threat.targeted,
    )


def _in_blocks(function: Callable[..., Any], args: tuple[Any, ...], size: int, count: jax.Array) -> Any:
    """Apply `function` to `size` rows at a time, which bounds memory. Blocks of padding give zeros."""
    apply = jax.jit(lambda block: cpu.tuned(lambda: function(*block), hot=False))
    blocks = jax.tree.map(lambda leaf: leaf.reshape(-1, size, *leaf.shape[1:]), args)
    total = len(jax.tree.leaves(blocks)[0])
    if total == 1:
        return apply(args)

    def apply_if_real(item: tuple[jax.Array, Any]) -> Any:
        index, block = item
        shapes = apply.eval_shape(block)
        return jax.lax.cond(index * size < count, apply, lambda _: jax.tree.map(jnp.zeros_like, shapes), block)

    return jax.tree.map(
        lambda leaf: jax.lax.collapse(leaf, 0, 2), jax.lax.map(apply_if_real, (jnp.arange(total), blocks))
    )
