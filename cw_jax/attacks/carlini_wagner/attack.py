"""The form that the paper's three attacks take: a plan for the norm, and the parts that users can swap."""

import optax
from flax import struct

from cw_jax import norms
from cw_jax.attacks.carlini_wagner.descent import Descent
from cw_jax.attacks.carlini_wagner.parts import Parts
from cw_jax.attacks.carlini_wagner.plan import Plan
from cw_jax.constraints import Constraint
from cw_jax.core.arguments import require_choice, require_count, require_part
from cw_jax.core.method import Task
from cw_jax.execution.attack import Attack
from cw_jax.norms import Norm
from cw_jax.objectives import Objective
from cw_jax.search import Bracket, Search


class PaperAttack(Attack):
    metric: Norm
    plan: Plan
    search: Search
    steps: int
    objective: Objective = struct.field(pytree_node=False)
    constraint: Constraint = struct.field(pytree_node=False)
    optimizer: optax.GradientTransformation | None = struct.field(pytree_node=False)
    restarts: int = struct.field(pytree_node=False)
    warm_start: bool = struct.field(pytree_node=False, default=True)
    early_stop: str | None = struct.field(pytree_node=False, default="converged")

    @property
    def norm(self) -> str | Norm:
        return norms.as_argument(self.metric)

    def advice(self) -> str:
        if isinstance(self.search, Bracket) and self.search.first is None:
            return ""
        return "The values of c may be too low: raise them, or keep the default search."

    def checked(self) -> "PaperAttack":
        """This attack, once its settings are known to make sense."""
        require_count("steps", self.steps)
        require_count("restarts", self.restarts)
        require_choice("early_stop", self.early_stop, ("converged", "stalled", None))
        require_part("objective", self.objective, "cw.objectives.f6", "__call__")
        require_part("constraint", self.constraint, "cw.constraints.tanh", "to_variable", "to_input", "project")
        require_part("search", self.search, "cw.search.bisection()", "init", "update", "rounds")
        if self.optimizer is not None:
            require_part("optimizer", self.optimizer, "optax.adam(1e-2)", "init", "update")
        return self

    def method(self, task: Task) -> Descent:
        task.model.require_gradients(f"The paper's {norms.title(task.norm.name)} attack")
        optimizer = self.optimizer or self.plan.optimizer(self.steps)
        parts = Parts.of(self.objective, self.constraint, optimizer, self.search, task)
        return Descent(
            parts,
            self.plan,
            self.steps,
            self.search.rounds,
            self.restarts,
            scaled_steps=self.optimizer is None,
            warm_start=self.warm_start,
            early_stop=self.early_stop,
        )
