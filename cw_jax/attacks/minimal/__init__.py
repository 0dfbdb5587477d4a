"""The recommended attack: successive `halving` over candidates, moved by `proximal` steps and, in L0, by `swaps`."""

from flax import struct

from cw_jax import norms
from cw_jax.attacks.gradient_free.method import gradient_free
from cw_jax.attacks.minimal.flat import Flat
from cw_jax.attacks.minimal.halving import SuccessiveHalving
from cw_jax.attacks.minimal.sequence import Sequence
from cw_jax.attacks.minimal.settings import INFEASIBILITY_PENALTY, SMOOTHING, STAGES, STEPS, SWAP_STAGES
from cw_jax.attacks.minimal.swaps import Swaps
from cw_jax.core.arguments import require_count
from cw_jax.core.method import Method, Task
from cw_jax.core.record import describe
from cw_jax.execution.attack import Attack
from cw_jax.norms import Norm


class Minimal(Attack):
    metric: Norm
    passes: int = struct.field(pytree_node=False)

    @property
    def norm(self) -> str | Norm:
        return norms.as_argument(self.metric)

    def __str__(self) -> str:
        return f"minimal({describe(self.norm)}, passes={self.passes})"

    def method(self, task: Task) -> Method:
        name, steps = (
            task.norm.name if task.norm.name in STEPS else "l1",
            max(1, self.passes // task.model.draws.per_pass),
        )

        if task.model.feedback != "gradients":
            return Flat(gradient_free(task, steps))

        def proximal(steps: int) -> SuccessiveHalving:
            return SuccessiveHalving.of(
                STEPS[name], STAGES[name], INFEASIBILITY_PENALTY[name], SMOOTHING[name], steps, task
            )

        if not task.norm.counts_pixels:
            return Flat(proximal(steps))
        # Swaps are best where gradients are honest, and proximal steps where they mislead.
        first = min(steps, max(100, steps // 3))
        swaps = SuccessiveHalving.of(
            Swaps(), SWAP_STAGES, INFEASIBILITY_PENALTY["swaps"], SMOOTHING["swaps"], first, task
        )
        return Flat(Sequence(swaps, proximal(steps - first)) if steps > first else swaps)


def minimal(norm: str | Norm = "l2", *, passes: int = 1000) -> Attack:
    """The closest adversarial examples that `passes` model evaluations per input can find.

    Args:
        norm: "l2", "linf", "l1", "l0", or a `cw.Norm` of your own.
        passes: The budget for each input's search. 100 suits undefended models; the default is for defended ones.

    Returns:
        The attack.

    Example:
        >>> attack = cw.attacks.minimal("linf", passes=100)
        >>> round(float(attack(lambda x: 2 * x, np.float32([[0.7, 0.3]])).distance[0]), 2)
        0.2
    """
    return Minimal(norms.resolve(norm), require_count("passes", passes))
