"""The recommended attack: successive `halving` over trials of `proximal` steps or, in L0, of `swaps`."""

import jax
from flax import struct

from cw_jax import norms
from cw_jax.attacks.flat import Flat
from cw_jax.attacks.gradient_free.method import gradient_free
from cw_jax.attacks.gradient_free.search import Search
from cw_jax.attacks.minimal.descent import Descent
from cw_jax.attacks.minimal.fallback import WithFallback
from cw_jax.attacks.minimal.halving import SuccessiveHalving
from cw_jax.attacks.minimal.restarts import Restarts
from cw_jax.attacks.minimal.settings import Settings, settings_for
from cw_jax.attacks.minimal.trial import Trials
from cw_jax.core.arguments import require_count, require_part
from cw_jax.core.method import Method, Task
from cw_jax.core.record import describe
from cw_jax.execution.attack import Attack
from cw_jax.norms import Norm
from cw_jax.objectives import Objective


class Searching(Attack):
    """What `minimal` and `within` share: their options, and the choice between gradients and a search without."""

    metric: Norm
    passes: int = struct.field(pytree_node=False)
    objective: Objective | None = struct.field(pytree_node=False)
    restarts: int = struct.field(pytree_node=False)

    @property
    def norm(self) -> str | Norm:
        return norms.as_argument(self.metric)

    def as_call(self, builder: str, *arguments: str) -> str:
        objective = "" if self.objective is None else f", objective={describe(self.objective)}"
        restarts = "" if self.restarts == 1 else f", restarts={self.restarts}"
        return f"{builder}({', '.join([describe(self.norm), *arguments])}, passes={self.passes}{objective}{restarts})"

    def most_passes(self) -> int:
        return self.passes

    def steps(self, task: Task) -> int:
        return max(1, self.passes // task.model.draws.per_pass)

    def descent(self, task: Task, settings: Settings) -> Descent:
        raise NotImplementedError

    def search(self, task: Task, settings: Settings, budget: float | jax.Array | None = None) -> Method:
        """To run inside `Flat`."""
        search: Method
        if task.model.feedback != "gradients":
            if self.objective is not None:
                raise ValueError("An objective steers gradient steps, and a black box has none. Leave it out.")
            search = gradient_free(Search.of(task, budget), self.passes)
        # The search takes long to compile, and a random model's margins are too noisy for it.
        elif task.model.may_mislead and not task.model.draws.random:
            search = WithFallback(self.descent(task, settings), Search.of(task, budget))
        else:
            search = self.descent(task, settings)
        return search if self.restarts == 1 else Restarts(search, self.restarts)


class Minimal(Searching):
    def __str__(self) -> str:
        return self.as_call("minimal")

    def method(self, task: Task) -> Method:
        return Flat(self.search(task, settings_for(task)))

    def descent(self, task: Task, settings: Settings) -> SuccessiveHalving:
        return SuccessiveHalving.of(Trials.of(task, settings, self.objective), self.steps(task), task)


def checked_options(
    norm: str | Norm, passes: int, objective: Objective | None, restarts: int
) -> tuple[Norm, int, Objective | None, int]:
    if objective is not None:
        require_part("objective", objective, "cw.objectives.f6", "__call__")
    return norms.resolve(norm), require_count("passes", passes), objective, require_count("restarts", restarts)


def minimal(
    norm: str | Norm = "l2", *, passes: int = 1000, objective: Objective | None = None, restarts: int = 1
) -> Attack:
    """The closest adversarial examples that `passes` model evaluations per input can find.

    Args:
        norm: "l2", "linf", "l1", "l0", or a `cw.Norm` of your own.
        passes: The budget for each input's search. 100 suits undefended models; the default is for defended ones.
        objective: `f(logits, goal)`, one of `cw.objectives` or your own. Its gradient gives each step's direction,
            unless it is zero. The default is the margin, with a weight for each class that a target has to beat.
        restarts: Whole searches, of `passes` each. Every one has its own noise.

    Returns:
        The attack.

    Example:
        >>> attack = cw.attacks.minimal("linf", passes=100)
        >>> round(float(attack(lambda x: 2 * x, np.float32([[0.7, 0.3]])).distance[0]), 2)
        0.2
    """
    return Minimal(*checked_options(norm, passes, objective, restarts))
