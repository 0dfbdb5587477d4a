"""A search made of trials, one after another. Its subclasses choose them."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

from cw_jax._jaxpr.gradient_rules import Rules
from cw_jax.attacks.minimal.observation import Observation
from cw_jax.attacks.minimal.trial import Trial, Trials
from cw_jax.core.method import Method
from cw_jax.core.problem import Probe, Problem


class Descent(Method):
    """Its state has the running `trial` and the passes `spent`. With `ask` and `tell`, the caller can make the pass."""

    trials: Trials
    passes: int | jax.Array

    @property
    def twins(self) -> int:
        """Where the model has steps, the first candidate runs twice: with their substitute slopes, and without."""
        return 1 + bool(self.trials.steps)

    def substitutes_for(self, index: jax.Array, estimates: jax.Array) -> jax.Array:
        """Whether this candidate follows the substitute slopes. Those after the twins do as the better twin did."""
        return (index == 0) | (index > 1) & (estimates[0] <= estimates[1]) if self.twins > 1 else jnp.bool_(True)

    def substitutions(self) -> tuple[str, ...]:
        return self.trials.steps + ("ReLU",) * self.trials.has_kinks

    def step(self, problem: Problem, state: chex.ArrayTree) -> tuple[chex.ArrayTree, Probe, jax.Array]:
        point, rules = self.ask(problem, state)
        state, probe, _ = self.tell(problem, state, *problem.replace(rules=rules).linearize(point))
        return state, probe, self.is_due(state)

    def ask(self, problem: Problem, state: chex.ArrayTree) -> tuple[jax.Array, Rules | None]:
        """The point to try, and the slopes to use there."""
        return problem.x + state.trial.iterate.delta, self.trials.rules(problem, state.trial)

    def tell(
        self, problem: Problem, state: chex.ArrayTree, probe: Probe, pull_back: Callable[[jax.Array], jax.Array]
    ) -> tuple[chex.ArrayTree, Probe, Observation]:
        raise NotImplementedError

    def runs_twin(self, state: chex.ArrayTree) -> jax.Array:
        raise NotImplementedError

    def is_due(self, state: chex.ArrayTree) -> jax.Array:
        return state.trial.step >= state.trial.length

    def cut_short(self, trial: Trial, spent: jax.Array) -> Trial:
        """The passes may have been cut since the trial began."""
        return trial._replace(length=jnp.minimum(trial.length, trial.step + self.passes - spent))
