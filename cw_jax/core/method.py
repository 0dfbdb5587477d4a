"""The interface between the engine and a search."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import struct

from cw_jax.core.arithmetic import select
from cw_jax.core.problem import Probe, Problem
from cw_jax.core.threat import Threat
from cw_jax.goals import Goal
from cw_jax.models.classifier import Classifier
from cw_jax.norms import Norm

SLOTS = "cw_slots"


class Task(NamedTuple):
    """The shapes that an attack is about to run on."""

    example: jax.ShapeDtypeStruct
    norm: Norm
    model: Classifier
    label: jax.ShapeDtypeStruct  # Of one input.
    threat: Threat

    @property
    def goal(self) -> Goal:
        return self.threat.goal

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.model.output_shape


class Method(struct.PyTreeNode):
    """A search on one input, as a state machine. The engine vmaps it, and keeps the closest success that it probes.

    An attack of your own is a subclass of both `Attack` and `Method`. Its fields are its settings, as in a dataclass.

    Example:
        >>> class GradientSteps(cw.Attack, cw.Method):
        ...     norm = "l2"
        ...     rate: float = 0.01
        ...
        ...     def init(self, problem):
        ...         return problem.x, 0
        ...
        ...     def step(self, problem, state):
        ...         point, count = state
        ...         probe, gradient = problem.differentiate(point, cw.objectives.f6)
        ...         return (point - self.rate * gradient, count + 1), probe, probe.met | (count >= 100)
        >>> cw.run(GradientSteps(), lambda x: 2 * x, np.float32([[0.7, 0.3]]), progress=False).success
        array([ True])
    """

    maps_lanes: ClassVar[bool] = False  # Whether `step` goes through `Lanes.map`, so that devices can share one input.
    init_passes: ClassVar[int] = 0
    lowers_radius: ClassVar[bool] = False  # Whether, in L∞ on a lattice, to search smaller radii than the one found.
    is_uneven: ClassVar[bool] = False  # Whether a few inputs take most of the passes.
    is_final: ClassVar[bool] = False  # Whether its successes are on the lattice already, and must not move.

    def init(self, problem: Problem) -> chex.ArrayTree:
        """Start on one input.

        Args:
            problem: The input, its box and the model.

        Returns:
            The first state: any pytree of arrays.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method init(self, problem).")

    def step(self, problem: Problem, state: chex.ArrayTree) -> tuple[chex.ArrayTree, Probe, jax.Array]:
        """Try one point, or one for each of `lanes()` under `jax.vmap`.

        Args:
            problem: The input, its box and the model.
            state: From `init`, or from the last step.

        Returns:
            The next state, the probe or probes, and whether this round is over.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method step(self, problem, state).")

    def next_round(self, problem: Problem, state: chex.ArrayTree, best: Probe) -> tuple[chex.ArrayTree, jax.Array]:
        """Work between rounds, without running the model. By default the first round ends the search.

        Args:
            problem: The input and its box.
            state: From the last step.
            best: The closest success so far, or the input itself.

        Returns:
            The next state, and whether the search is over.
        """
        return state, jnp.bool_(True)

    def sufficient_distance(self) -> float | jax.Array | None:
        """The distance beyond which an example does not count, and inside which it ends the search."""
        return None

    def substitutions(self) -> tuple[str, ...]:
        """The operations whose gradient this method replaces."""
        return ()

    def lanes(self) -> int:
        """How many passes one step makes.

        Returns:
            1 by default.
        """
        return 1


def where_needed[Tree](needed: jax.Array, update: Callable[[Tree], Tree], state: Tree) -> Tree:
    """For `Method.step`: `update(state)` if `needed`, else `state`. It costs nothing when no slot needs it."""
    anywhere = jax.lax.psum(needed.astype(jnp.int32), SLOTS) > 0
    return jax.lax.cond(anywhere, lambda state: select(needed, update(state), state), lambda state: state, state)
