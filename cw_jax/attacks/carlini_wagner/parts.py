"""The swappable parts of the paper's attacks, traced for one lane so that equal parts share a compiled program."""

import jax
import optax
from flax import struct

from cw_jax._jaxpr import analysis
from cw_jax._jaxpr.tracing import Traced, trace
from cw_jax.constraints import Constraint, clipped, projected
from cw_jax.core.arguments import require_like
from cw_jax.core.method import Task
from cw_jax.core.user_parts import traced_objective
from cw_jax.objectives import Objective
from cw_jax.search import Search


class Parts(struct.PyTreeNode):
    objective: Traced
    constraint: Constraint
    optimizer_init: Traced
    optimizer_update: Traced
    search_init: Traced
    search_update: Traced
    affine_constraint: bool = struct.field(pytree_node=False)

    @classmethod
    def of(
        cls,
        objective: Objective,
        constraint: Constraint,
        optimizer: optax.GradientTransformation,
        search: Search,
        task: Task,
    ) -> "Parts":
        example, scalar = task.example, jax.ShapeDtypeStruct((), task.example.dtype)
        score = traced_objective(objective, task)

        to_variable = trace(constraint.to_variable, example, example, example)
        variable = to_variable.output
        to_input, project = (
            trace(part, variable, example, example) for part in (constraint.to_input, constraint.project)
        )
        require_like("A constraint's to_input must return an input", to_input.output, example)
        require_like("A constraint's project must return a variable", project.output, variable)

        optimizer_init = trace(optimizer.init, variable)
        try:
            optimizer_update = trace(optimizer.update, variable, optimizer_init.output, variable)
        except TypeError as error:
            raise ValueError(
                "The optimizer must need only gradients and parameters. "
                f"Line searches, as in optax.lbfgs(), and other users of the loss value cannot run: {error}"
            ) from error

        require_like(
            "An optimizer's update must return a step and a state",
            optimizer_update.output,
            (variable, optimizer_init.output),
        )

        search_init = trace(search.init, scalar)
        c, state = search_init.output
        if len(c.shape) != 1:
            raise ValueError(f"A search must propose a vector of c, one value per lane; got shape {c.shape}.")
        search_update = trace(search.update, state, c, jax.ShapeDtypeStruct(c.shape, bool))
        require_like("A search's update must return the same as its init", search_update.output, search_init.output)
        traced = Constraint(to_variable, to_input, project)
        return cls(
            score,
            traced,
            optimizer_init,
            optimizer_update,
            search_init,
            search_update,
            constraint in (clipped, projected),
        )

    @property
    def width(self) -> int:
        return self.search_init.output[0].shape[0]

    @property
    def search_uses_guess(self) -> bool:
        return analysis.uses_argument(self.search_init, 0)
