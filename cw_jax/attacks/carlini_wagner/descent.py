"""What the paper's three attacks share: rounds of descent on penalty(δ) + c·f(x + δ).

Each restart is a chain of rounds with one lane per value of c, and moves on without waiting for the others.
A `Plan` supplies what is particular to a norm.
"""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import struct

from cw_jax import norms
from cw_jax.attacks.carlini_wagner.parts import Parts
from cw_jax.attacks.carlini_wagner.plan import Incumbent, Plan
from cw_jax.attacks.carlini_wagner.scales import frame, linearised, usable_gradient, variable_per_input
from cw_jax.core.arithmetic import ratio, select
from cw_jax.core.method import Method
from cw_jax.core.problem import Probe, Problem, closest
from cw_jax.goals import Goal

CHECKS_PER_ROUND = 10
LARGEST_GUESS = 1e9
STALL = 1e-4
FLAT_STARTS = 64  # Random starts in search of a gradient, where the input has none. They do not count as rounds.


class Lane(NamedTuple):
    variable: jax.Array
    optimizer: chex.ArrayTree
    checked_loss: jax.Array
    stalled: jax.Array
    won: jax.Array


class Chain(NamedTuple):
    lanes: chex.ArrayTree  # A `Lane` for each value of c.
    c: jax.Array
    c_unit: jax.Array  # 1, unless c is so large that the search could not raise it.
    search: chex.ArrayTree
    stage: chex.ArrayTree
    incumbent: Incumbent
    size: jax.Array  # A typical entry of δ, which sets the default optimizer's step.
    step: jax.Array
    rounds: jax.Array  # Those that count against the search.
    starts: jax.Array
    has_gradient: jax.Array  # At the input itself.
    flat_start: jax.Array  # This round began where there is none either.
    due: jax.Array
    over: jax.Array


class Shared(NamedTuple):
    """What a lane needs to know of its chain."""

    stage: chex.ArrayTree
    size: jax.Array
    step: jax.Array


class Descent(Method):
    maps_lanes = True
    lowers_radius = True

    parts: Parts
    plan: Plan
    steps: int
    rounds: int
    restarts: int = struct.field(pytree_node=False)
    scaled_steps: bool = struct.field(pytree_node=False)
    warm_start: bool = struct.field(pytree_node=False)
    early_stop: str | None = struct.field(pytree_node=False)

    def lanes(self) -> int:
        return self.restarts * self.parts.width

    def init(self, problem: Problem) -> Chain:
        chain = self._chain(problem, self.plan.init(problem))
        best = problem.incumbent
        if problem.start is not None:
            incumbent = chain.incumbent._replace(point=best.point, distance=best.distance)
            stage, _ = self.plan.next(problem, chain.stage, incumbent, best.met)
            chain = select(best.met, chain._replace(incumbent=incumbent, stage=stage), chain)
        distance, restarts = chain.incumbent.distance, jnp.arange(self.restarts)
        return jax.vmap(lambda restart: self._begin(problem, chain, restart, distance, best.point))(restarts)

    def step(self, problem: Problem, state: Chain) -> tuple[Chain, Probe, jax.Array]:
        width = self.parts.width
        shared = jax.tree.map(lambda leaf: jnp.repeat(leaf, width, 0), Shared(state.stage, state.size, state.step))
        lanes, c = jax.tree.map(
            lambda leaf: jax.lax.collapse(leaf, 0, 2), (state.lanes, state.c * state.c_unit[:, None])
        )
        stepped = problem.lanes.map(functools.partial(self._step_lane, problem), shared, lanes, c)
        stepped = jax.tree.map(lambda leaf: leaf.reshape(self.restarts, width, *leaf.shape[1:]), stepped)
        chains, probes = jax.vmap(self._absorb)(state, *stepped), stepped[1]
        return chains, probes, chains.due.any()

    def next_round(self, problem: Problem, state: Chain, best: Probe) -> tuple[Chain, jax.Array]:
        def next_round(chain: Chain, restart: jax.Array) -> Chain:
            won = chain.lanes.won.any()
            free_round = (won & self.plan.stops_at_win) | chain.flat_start
            c, search = select(
                free_round, (chain.c, chain.search), self.parts.search_update(chain.search, chain.c, chain.lanes.won)
            )
            stage, exhausted = self.plan.next(problem, chain.stage, chain.incumbent, won)
            rounds = chain.rounds + ~free_round
            over = exhausted | (rounds >= self.rounds)
            moved = chain._replace(lanes=None, c=c, search=search, stage=stage, rounds=rounds, over=over)
            if again := self.plan.restart_chain(problem, stage):
                moved = select(over & ~exhausted & again.wanted, self._chain(problem, again.stage), moved)
            return select(chain.due, self._begin(problem, moved, restart, best.distance, best.point), chain)

        chains = jax.vmap(next_round)(state, jnp.arange(self.restarts))
        return chains, chains.over.all()

    def _chain(self, problem: Problem, stage: chex.ArrayTree) -> Chain:
        """At the input, with no lanes yet."""
        shortfall, gradient = linearised(problem)
        guess = self.plan.guess(problem, shortfall, gradient)
        c_unit = jnp.maximum(guess / LARGEST_GUESS, 1) if self.parts.search_uses_guess else jnp.ones_like(guess)
        c, search = self.parts.search_init(guess / c_unit)
        incumbent = Incumbent(problem.x, jnp.full_like(shortfall, jnp.inf), gradient, jnp.ones_like(gradient))
        zero, no, has_gradient = jnp.int32(0), jnp.bool_(False), usable_gradient(problem).any()
        return Chain(None, c, c_unit, search, stage, incumbent, shortfall, zero, zero, zero, has_gradient, no, no, no)

    def _begin(self, problem: Problem, chain: Chain, restart: jax.Array, distance: jax.Array, best: jax.Array) -> Chain:
        """Set up a round's lanes. `best` is the closest success of all chains, at `distance`."""
        x, solved = problem.x, chain.incumbent.distance < jnp.inf
        shortfall, gradient = linearised(problem)
        # Until something succeeds, the linearised distance was too hopeful: widen it round by round.
        estimate = gradient * shortfall / jnp.sum(gradient**2) * 2.0 ** jnp.minimum(chain.rounds, 30).astype(x.dtype)
        estimate = problem.clip(x + estimate) - x
        delta = jnp.where(solved, chain.incumbent.point - x, estimate)
        size = self.plan.stride(chain.stage) * ratio(jnp.sum(delta**2), jnp.sum(jnp.abs(delta)))

        warm = solved & (self.warm_start & ((restart == 0) | self.plan.stops_at_win))
        start = jnp.where(warm, self.plan.warm(chain.stage, chain.incumbent.point - x), 0)
        radius = norms.l2.distance(jnp.where(distance < jnp.inf, best - x, estimate))
        # A descent from a point with no gradient would never leave it.
        searching = ~solved & ~chain.has_gradient
        scattered = ~warm & ((restart > 0) | searching)
        ball = _unit_ball(problem.noise_key(restart, chain.starts), x)
        # Such starts spread ever wider, and share an offset so as to reach points where most values rise together.
        ball = jnp.where(searching, (ball + ball.ravel()[-1]) * (1 + chain.starts / 4).astype(x.dtype), ball)
        start = jnp.where(scattered, radius * ball, start)
        if problem.start is not None:
            given = problem.start.point - x
            start = jnp.where((restart == 0) & given.any(), self.plan.warm(chain.stage, given), start)
        start = self.plan.restrict(chain.stage, start)

        variable = self.parts.constraint.to_variable(problem.clip(x + start), *frame(problem, self.parts))
        no = jnp.bool_(False)
        lane = Lane(variable, self.parts.optimizer_init(variable), jnp.full_like(size, jnp.inf), no, no)
        lanes = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (self.parts.width, *jnp.shape(leaf))), lane)
        return chain._replace(lanes=lanes, size=size, step=jnp.int32(0), starts=chain.starts + 1, due=no)

    def _absorb(self, chain: Chain, lanes: Lane, probes: Probe, gradients: jax.Array, slopes: jax.Array) -> Chain:
        found, lane = closest(probes), jnp.argmin(probes.distance) if self.parts.width > 1 else 0
        improved = found.distance < chain.incumbent.distance
        incumbent = Incumbent(found.point, found.distance, gradients[lane], slopes[lane])
        if not self.plan.needs_gradient:
            incumbent = incumbent._replace(gradient=chain.incumbent.gradient, slope=chain.incumbent.slope)
        due = (chain.step + 1 >= self.steps) | lanes.stalled.all() | (lanes.won.any() & self.plan.stops_at_win)
        incumbent = select(improved, incumbent, chain.incumbent)
        flat_start = (chain.step == 0) & (chain.starts < FLAT_STARTS) & jnp.isinf(incumbent.distance) & ~gradients.any()
        flat_start &= ~chain.has_gradient
        due = (due | flat_start) & ~chain.over
        return chain._replace(lanes=lanes, incumbent=incumbent, step=chain.step + 1, flat_start=flat_start, due=due)

    def _step_lane(
        self, problem: Problem, chain: Shared, lane: Lane, c: jax.Array
    ) -> tuple[Lane, Probe, jax.Array, jax.Array]:
        parts, plan, x, (low, high) = self.parts, self.plan, problem.x, frame(problem, self.parts)
        _, to_input, project = parts.constraint
        # Measuring from the variable's own origin leaves untouched values exact.
        origin = to_input(parts.constraint.to_variable(x, low, high), low, high)
        free = problem.high > problem.low
        delta, pull_back = jax.vjp(
            lambda variable: plan.restrict(chain.stage, jnp.where(free, to_input(variable, low, high) - origin, 0)),
            lane.variable,
        )

        def score(logits: jax.Array, goal: Goal) -> jax.Array:
            # The objective is flat at a success, so a plan that needs a gradient there takes the margin's.
            margin = (goal.shortfall(logits) < 0) & plan.needs_gradient
            return jnp.where(margin, goal.margin(logits), parts.objective(logits, goal))

        probe, gradient = problem.differentiate(x + delta, score)
        penalty, penalty_gradient = jax.value_and_grad(lambda delta: plan.penalty(problem, chain.stage, delta))(delta)
        # Most norms have no gradient at 0, and JAX gives them NaN or 1 there.
        penalty_gradient = jnp.where(delta == 0, 0, penalty_gradient)
        inside = jnp.abs(problem.clip(x + delta) - (x + delta)) <= 1e-6 * (
            jnp.abs(x) + jnp.abs(delta) + jnp.abs(origin)
        )
        (descent,) = pull_back(penalty_gradient + c * jnp.where(inside, gradient, 0))
        # The default optimizer works in the input's own units, where a very wide bound cannot overflow its squares.
        unit = variable_per_input(problem, parts) if self.scaled_steps else 1
        largest = jnp.finfo(x.dtype).max ** 0.49
        updates, optimizer = parts.optimizer_update(
            jnp.clip(descent * unit, -largest, largest), lane.optimizer, lane.variable
        )
        variable = project(lane.variable + (updates * (chain.size * unit) if self.scaled_steps else updates), low, high)

        loss = penalty + c * parts.objective(probe.logits, problem.goal(probe.logits))
        check = chain.step % jnp.maximum(self.steps // CHECKS_PER_ROUND, 1) == 0
        gain = lane.checked_loss - loss
        stalled = check & ((jnp.abs(gain) if self.early_stop == "converged" else gain) <= STALL * jnp.abs(loss))
        # A warm start is itself a success, and says nothing of c until the descent has had time to leave it.
        settled = (chain.step > self.steps // 4) | (not self.warm_start)
        lane = Lane(
            variable.astype(lane.variable.dtype),
            optimizer,
            jnp.where(check, loss, lane.checked_loss).astype(x.dtype),
            lane.stalled | (stalled & (self.early_stop is not None)),
            (lane.won & settled) | plan.wins(chain.stage, probe),
        )
        probe = probe._replace(finite=probe.finite & jnp.isfinite(variable).all())
        slope = jax.jvp(lambda v: to_input(v, low, high), (lane.variable,), (jnp.ones_like(lane.variable),))[1]
        return lane, probe, gradient, slope


def _unit_ball(key: jax.Array, like: jax.Array) -> jax.Array:
    """Uniform in the ball: a point of the sphere two dimensions up, projected. `jax.random.ball` compiles slowly."""
    normal = jax.random.normal(key, (like.size + 2,), like.dtype)
    return (normal[2:] / jnp.linalg.norm(normal)).reshape(like.shape)
