"""The one loop that every attack runs on.

A method is written for one input. The engine vmaps it over a fixed number of slots, so the model is called once per
step on all lanes, keeps each input's closest success, and hands the slot of a finished input to a waiting one.
"""

import chex
import jax
import jax.numpy as jnp
from flax import struct

from cw_jax import norms
from cw_jax._jaxpr import accelerator, cpu
from cw_jax.core import history
from cw_jax.core.arithmetic import select, take
from cw_jax.core.clean import Clean
from cw_jax.core.discretization import tried_start
from cw_jax.core.lanes import Lanes
from cw_jax.core.method import SLOTS, Method
from cw_jax.core.problem import Problem, closest, unchanged
from cw_jax.core.rows import Fault, Row, in_blocks
from cw_jax.core.setting import Setting
from cw_jax.core.threat import Inputs
from cw_jax.norms import Norm


class Job(struct.PyTreeNode):
    """All that the search needs but the inputs."""

    setting: Setting
    norm: Norm
    method: Method
    lanes: Lanes = struct.field(pytree_node=False)
    keeps_history: bool = struct.field(pytree_node=False)
    # Steps with no decision between them. For each branch or loop condition, a GPU waits for the host.
    burst: int = struct.field(pytree_node=False, default=1)
    is_brief: bool = struct.field(pytree_node=False, default=False)  # Compiling takes longer than the search.

    def problem(self, row: Row) -> Problem:
        return Problem(self.setting, self.norm, row.clean, row.passes, lanes=self.lanes)


def clean_pass(setting: Setting, inputs: Inputs, count: jax.Array, slots: int) -> Row:
    """Rows from `count` on are padding, and never run. There must be a multiple of `slots`."""
    threat, draws = setting.threat, setting.model.draws

    def clean_row(given: Inputs, real: jax.Array) -> Row:
        clean = Clean.of(setting, given)
        best = unchanged(setting, clean)
        valid = real & ~threat.outside(given.x).any() & clean.goal.is_valid(clean.goal.label, clean.logits.shape)
        valid &= (given.confidence >= 0) & jnp.isfinite(given.confidence)
        if (lattice := threat.lattice) is not None:
            valid &= ~lattice.off_lattice(given.x).any()
            if threat.integer:
                valid &= jnp.all((lattice.high - lattice.low) % lattice.intervals == 0)
        if threat.table is not None and threat.table.groups:
            valid &= ~threat.table.not_one_hot(given.x[None]).any()
        in_range = best.met | ~best.finite | clean.in_range()
        fault = jnp.select([~valid, ~in_range], [Fault.INPUT.value, Fault.SCALE.value]).astype(jnp.int32)
        passes = jnp.int32(draws.per_verdict)
        return Row(clean, None, best, passes, valid & in_range & ~best.met, fault, best.finite & clean.finite_gradient)

    return in_blocks(jax.vmap(clean_row), (inputs, jnp.arange(len(inputs.x)) < count), slots, count)


def initialize(job: Job, rows: Row, count: jax.Array, slots: int) -> Row:
    """The rows with their first `state`, and without their `clean`, which has not changed."""
    draws, budget = job.setting.model.draws, job.method.sufficient_distance()

    def first(row: Row) -> Row:
        problem, passes, best, running = job.problem(row), row.passes, row.best, row.running
        if row.clean.start is not None:
            problem, passes = problem.replace(start=tried_start(problem)), passes + draws.per_verdict
            inside = jnp.bool_(False) if budget is None else norms.fits(problem.incumbent.distance, budget)
            best = select(running & (inside | (not job.method.is_final)), problem.incumbent, best)
            problem, running = problem.replace(tick=passes), running & ~inside
        distances = None
        if job.keeps_history:
            distances = history.noted(jnp.full(len(history.MARKS), row.best.distance), passes, best.distance)
        passes += draws.per_pass * job.method.init_passes
        return Row(None, job.method.init(problem), best, passes, running, row.fault, row.finite, distances)  # type: ignore[arg-type]

    return in_blocks(jax.vmap(first), (rows,), slots, count)


def advance(job: Job, rows: Row, steps: jax.Array, slots: int) -> Row:
    """Run `steps` steps, rounded up to whole bursts, or until every row has finished."""

    def step(_: object, block: Row) -> Row:
        if job.setting.platform == "cpu":
            return cpu.tuned(lambda: _step(job, block), brief=job.is_brief)
        return accelerator.tuned(lambda: _step(job, block), job.setting.platform)

    def burst(carry: tuple[Row, jax.Array]) -> tuple[Row, jax.Array]:
        block, left = carry
        return step(0, block) if job.burst == 1 else jax.lax.fori_loop(0, job.burst, step, block), left - job.burst

    def run_block(block: Row, left: jax.Array, refill_at: jax.Array | int) -> tuple[Row, jax.Array]:
        return jax.lax.while_loop(
            lambda carry: (carry[0].running.sum() > refill_at) & (carry[1] > 0), burst, (block, left)
        )

    def refill_and_run(carry: tuple[Row, jax.Array]) -> tuple[Row, jax.Array]:
        rows, left = carry
        chosen = jnp.argsort(~rows.running, stable=True)[:slots]
        refill_at = jnp.where(rows.running.sum() > slots, slots - max(1, slots // 16), 0)
        block, left = run_block(take(rows, chosen), left, refill_at)
        return jax.tree.map(lambda leaf, part: leaf.at[chosen].set(part, unique_indices=True), rows, block), left

    if len(rows.running) == slots:
        return run_block(rows, steps, 0)[0]
    return jax.lax.while_loop(lambda carry: carry[0].running.any() & (carry[1] > 0), refill_and_run, (rows, steps))[0]


def _step(job: Job, block: Row) -> Row:
    def step(row: Row) -> tuple[Row, jax.Array]:
        state, probes, round_over = job.method.step(job.problem(row), row.state)
        candidate = closest(probes)
        row = row._replace(
            state=state,
            best=select(row.running & (candidate.distance < row.best.distance), candidate, row.best),
            passes=row.passes + row.running * job.method.lanes() * job.setting.model.draws.per_pass,
            finite=row.finite & (probes.finite.all() | ~row.running),
        )
        if row.history is not None:
            row = row._replace(history=history.noted(row.history, row.passes, row.best.distance))
        return row, round_over & row.running

    def next_round(row: Row, due: jax.Array) -> tuple[chex.ArrayTree, jax.Array]:
        state, over = job.method.next_round(job.problem(row), row.state, row.best)
        return select(due, state, row.state), row.running & ~(due & over)

    block, due = jax.vmap(step, axis_name=SLOTS)(block)
    if job.burst > 1:
        state, running = jax.vmap(next_round)(block, due)
    else:
        state, running = jax.lax.cond(
            due.any(), lambda: jax.vmap(next_round)(block, due), lambda: (block.state, block.running)
        )
    return block._replace(state=state, running=running)
