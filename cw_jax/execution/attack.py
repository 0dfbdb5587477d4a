"""The call that every attack takes."""

from typing import TYPE_CHECKING, ClassVar, Unpack

from flax import struct
from jax.sharding import AbstractMesh
from numpy.typing import ArrayLike

from cw_jax._jaxpr import context, explicit_sharding
from cw_jax.core.lanes import Lanes
from cw_jax.core.method import Method, Task
from cw_jax.core.result import Result
from cw_jax.execution import driver, stepper
from cw_jax.execution.call import Call, Options
from cw_jax.execution.chunking import Chunking
from cw_jax.execution.layout import Layout
from cw_jax.execution.sharding import automatic, placed_like
from cw_jax.execution.stepper import Stepper
from cw_jax.models.batch import Model
from cw_jax.norms import Norm


class Attack(struct.PyTreeNode):
    """A pure function from a model and a batch to a `Result`. Its numbers are pytree leaves.

    The builders in `cw.attacks` and `cw.baselines` return one. To write your own, see `Method`.
    """

    takes_start: ClassVar[bool] = True

    if TYPE_CHECKING:

        @property
        def norm(self) -> str | Norm: ...

    def method(self, task: Task) -> Method:
        """The search to run on this task. An attack with no parts to trace is its own."""
        if not isinstance(self, Method):
            raise TypeError(f"{type(self).__name__} must be a subclass of cw.Method as well as of cw.Attack.")
        return self

    def most_passes(self) -> int | None:
        """Of one search, if that is known."""
        return None

    def advice(self) -> str:
        """What to change if an input was not fooled."""
        return ""

    def __call__(
        self, model: Model, x: ArrayLike, labels: ArrayLike | None = None, **options: Unpack[Options]
    ) -> Result:
        """Find the closest adversarial example for each row of `x`. This works under `jit`, `vmap` and `grad`.

        Args:
            model: A callable from a batch to its logits.
            x: A batch of any rank.
            labels: The classes to leave. With neither these nor `targets`, the model's own predictions.
            **options: `targets`, the classes to reach. `bounds`, a pair (low, high) that broadcasts against one
                input: (0, 1) by default, or (0, 255) for uint8. `levels`, the number of evenly spaced values the
                result may take; integer input stays integer. `confidence`, the logit margin to reach. `mask`, true
                where `x` may change. `channel_axis`, along which values count once in L0. `key`, for randomness.
                `mesh`, the devices to spread the lanes over. `goal`, one of `cw.goals` or a margin of your own.
                `context`, a second argument for the model, with a row for each input. `one_hot` and `weights`, for
                tables, whose `levels` may differ by feature. `start`, examples to go on from. `history`, whether to
                record the best distance against the passes spent.

        Returns:
            One row for each input, in JAX arrays. A bad input or label is `Status.INVALID`, and no error.

        Example:
            >>> attack = cw.attacks.minimal("l2", passes=100)
            >>> round(float(attack(lambda x: 2 * x, jnp.array([[0.7, 0.3]])).distance[0]), 2)
            0.28
        """
        if (
            context.under_trace()
            or not getattr(x, "is_fully_addressable", True)
            or isinstance(options.get("mesh"), AbstractMesh)
        ):
            x, labels, options = explicit_sharding.replicated((x, labels, options))
            return stepper.solve(Call.of(self, model, x, labels, options))
        with automatic(x):
            return placed_like(x, driver.solve(Call.on_host(self, model, x, labels, options), strict=False))

    def stepper(
        self, model: Model, x: ArrayLike, labels: ArrayLike | None = None, **options: Unpack[Options]
    ) -> Stepper:
        """This attack, to run step by step. All the inputs pass through the model together, on one device.

        Args:
            model: As for a call.
            x: As for a call.
            labels: As for a call.
            **options: As for a call, but with no `mesh`.

        Returns:
            An object with `init`, `step` and `result`. `Stepper` has an example.
        """
        call = Call.of(self, model, x, labels, options)
        if call.mesh is not None or len(call.inputs.x) == 0:
            raise ValueError("A stepper takes at least one input, and no mesh.")
        return Stepper(call, Chunking(Layout(len(call.inputs.x)), Lanes(call.method.lanes()), 1, 1))
