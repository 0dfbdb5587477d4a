"""An attack as pure functions: for the user's own loop, and for a call under `jit`, `vmap` or `grad`."""

import jax
import jax.numpy as jnp
import numpy as np

from cw_jax.core.arithmetic import take
from cw_jax.core.result import Result
from cw_jax.core.rows import Row
from cw_jax.execution.call import Call, with_originals
from cw_jax.execution.chunking import Chunking
from cw_jax.execution.programs import Programs

UNLIMITED = 2**31 - 1


class Stepper:
    """An attack on one batch, to run in a loop of your own. `Attack.stepper` makes one.

    The state is a pytree with a row for each input. Its `running` says which inputs are unfinished, `best` is the
    `Probe` of the closest success so far, `passes` counts the work, and `state` is the method's own.

    Example:
        >>> stepper = cw.attacks.minimal("l2", passes=100).stepper(lambda x: 2 * x, np.float32([[0.7, 0.3]]))
        >>> state, distances = stepper.init(), []
        >>> while state.running.any():
        ...     state = stepper.step(state)
        ...     distances.append(state.best.distance[0])
        >>> len(distances), bool(stepper.result(state).success[0])
        (100, True)
    """

    def __init__(self, call: Call, chunking: Chunking) -> None:
        layout = chunking.layout
        self._call, self._assignment = call, layout.assign(len(call.inputs.x), chunking.size)
        self._programs = Programs(*_constant((chunking.job(call), call.judge(layout.slots))), layout)

    def init(self) -> Row:
        """Make the clean pass, and start the search.

        Returns:
            The first state.
        """
        inputs, counts = _constant(self._call.rows(self._assignment.sources)), self._assignment.counts
        return self._programs.initialize(self._programs.clean_pass(inputs, counts), counts)

    def step(self, state: Row, steps: int = 1) -> Row:
        """Advance every input that is still running.

        Args:
            state: From `init`, or from an earlier step.
            steps: The most steps to take.

        Returns:
            The next state.
        """
        return self._programs.advance(state, jnp.full(len(self._assignment.counts), steps, np.int32))

    def result(self, state: Row) -> Result:
        """Judge the best points so far, as the end of an attack does.

        Args:
            state: From any step.

        Returns:
            One row for each input.
        """
        result, _ = self._programs.finish(state, self._assignment.counts)
        result = with_originals(_constant(self._call.inputs.x), take(result, self._assignment.places))
        return result.replace(record=self._call.record())


def solve(call: Call) -> Result:
    if len(call.inputs.x) == 0:
        return jax.device_put(call.blank(0).replace(x=call.inputs.x)).replace(record=call.record())
    stepper = Stepper(call, Chunking.fit(call, whole=True))
    return stepper.result(stepper.step(stepper.init(), UNLIMITED))


def _constant[Tree](tree: Tree) -> Tree:
    """A result is a constant to whatever differentiates through it, as in adversarial training."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if isinstance(leaf, jax.Array) else leaf, tree)
