"""The swappable parts of the paper's attacks, traced for one lane so that equal parts share a compiled program."""

import jax
import jax.numpy as jnp
import optax
from flax import struct

from cw_jax._jaxpr.tracing import Traced, trace
from cw_jax.constraints import Constraint
from cw_jax.execution.attack import Task
from cw_jax.goals import Goal
from cw_jax.objectives import Objective
from cw_jax.search import Search


class Parts(struct.PyTreeNode):
    objective: Traced
    constraint: Constraint
    optimizer_init: Traced
    optimizer_update: Traced
    search_init: Traced
    search_update: Traced

    @classmethod
    def of(
        cls,
        objective: Objective,
        constraint: Constraint,
        optimizer: optax.GradientTransformation,
        search: Search,
        task: Task,
    ) -> "Parts":
        example, classes, targeted, _ = task
        scalar = jax.ShapeDtypeStruct((), example.dtype)
        goal = Goal(jax.ShapeDtypeStruct((), jnp.int32), scalar, targeted)  # type: ignore[arg-type]
        score = trace(objective, jax.ShapeDtypeStruct((classes,), example.dtype), goal)
        if getattr(score.output, "shape", None) != ():
            raise ValueError(f"An objective must return one number for one input's logits; got {score.output}.")

        to_variable = trace(constraint.to_variable, example, example, example)
        variable = to_variable.output
        to_input, project = (
            trace(part, variable, example, example) for part in (constraint.to_input, constraint.project)
        )
        if to_input.output.shape != example.shape:
            raise ValueError(f"A constraint's to_input must return shape {example.shape}; got {to_input.output.shape}.")

        optimizer_init = trace(optimizer.init, variable)
        try:
            optimizer_update = trace(optimizer.update, variable, optimizer_init.output, variable)
        except TypeError as error:
            raise ValueError(
                "The optimizer must need only gradients and parameters. "
                f"Line searches, as in optax.lbfgs(), and other users of the loss value cannot run: {error}"
            ) from error

        search_init = trace(search.init, scalar)
        c, state = search_init.output
        if len(c.shape) != 1:
            raise ValueError(f"A search must propose a vector of c, one value per lane; got shape {c.shape}.")
        search_update = trace(search.update, state, c, jax.ShapeDtypeStruct(c.shape, bool))
        traced = Constraint(to_variable, to_input, project)
        return cls(score, traced, optimizer_init, optimizer_update, search_init, search_update)

    @property
    def width(self) -> int:
        return self.search_init.output[0].shape[0]
