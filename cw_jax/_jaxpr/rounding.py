"""How far rounding moves a model's output, to first order.

An operation that rounds its result v by a relative error u moves the margin m by u·v·∂m/∂v. Such errors are nearly
independent, so their squares add up. One backward pass gives the whole sum: each v passes through an identity whose
gradient rule adds (v·∂m/∂v)² to the gradient of an extra argument.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.core import primitives as p

from cw_jax._jaxpr import jaxprs, marks, primitives
from cw_jax._jaxpr.tracing import Traced
from cw_jax._jaxpr.varying import Varying, plain

# The largest relative error of one rounding.
FLOAT32, TF32, FLOAT16, BFLOAT16 = 2.0**-24, 2.0**-11, 2.0**-11, 2.0**-8
# In float32 and wider, other operations give the same bits in every program. These can be fused or rewritten.
FUSED = (p.mul_p, p.div_p)
CALLS = (primitives.JIT, primitives.REMAT)
ARITHMETIC = (*FUSED, *primitives.PRODUCTS, *primitives.SUMS, p.add_p, p.sub_p, p.convert_element_type_p)


@dataclasses.dataclass(frozen=True)
class Precision:
    """What a trace says of a model's arithmetic."""

    roundoff: float  # Of its coarsest type.
    reduced_products: bool  # Some may be taken in TF32 on a GPU, and in bfloat16 on a TPU.
    opaque: bool  # Some of its layers are in a loop, a custom rule or a callback, where they cannot be followed.

    @classmethod
    def of(cls, model: Traced) -> "Precision":
        every = list(jaxprs.equations(model.program.jaxpr))
        roundoff = max(_roundoff_of(model.arguments[0].aval.dtype), *map(_roundoff, every), 0)
        # A translated model gets its verdict from the original, whose sums are taken in another order.
        opaque = any(map(_is_opaque, every)) or bool(marks.notes(every, marks.FRAMEWORK))
        return cls(roundoff, any(map(_is_reduced, every)), opaque)

    def device_roundoff(self) -> jax.Array:
        """`roundoff` on the platform being compiled for."""
        return jnp.maximum(self.roundoff, product_roundoff() if self.reduced_products else 0)

    def __str__(self) -> str:
        names = {2.0**-53: "float64", FLOAT32: "float32", TF32: "float16 or TF32", BFLOAT16: "bfloat16"}
        name = names.get(self.roundoff, f"{round(-math.log2(self.roundoff))} bits")
        return name + ", with products at the device's reduced precision" * self.reduced_products


def product_roundoff() -> jax.Array:
    return jax.lax.platform_dependent(
        cpu=lambda: np.float32(0), tpu=lambda: np.float32(BFLOAT16), default=lambda: np.float32(TF32)
    )


def measuring(model: Traced, precision: Precision, variance: jax.Array, x: jax.Array, *others: Any) -> Any:
    """`model(x, *others)`. The gradient for `variance` is Σ (u·v·∂m/∂v)², in units of `precision.roundoff` squared."""
    reduced = product_roundoff() if precision.reduced_products else 0

    def counted(item: Any, squared_roundoff: Any) -> Any:
        if not (isinstance(item, Varying) and jnp.issubdtype(item.value.dtype, jnp.floating)):
            return item
        weight = jnp.asarray(squared_roundoff / precision.roundoff**2, variance.dtype)
        return Varying(_count(item.value, variance, weight))

    def run(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
        if not any(isinstance(item, Varying) for item in inputs):
            return jaxprs.bind(equation, inputs)
        roundoff, squared = _roundoff(equation), 0.0
        if equation.primitive in (*primitives.PRODUCTS, *primitives.SUMS):
            # Each partial sum is rounded too, in float32 at the least. They grow like a random walk, or steadily.
            partial_sums = _terms(equation) / 8 * min(roundoff, FLOAT32) ** 2
            factors = 2 * reduced**2 if _is_reduced(equation) else 0
            inputs, squared = [counted(item, partial_sums + factors) for item in inputs], roundoff**2 + partial_sums
        elif equation.primitive is p.reduce_precision_p:
            squared = 2 * roundoff**2  # The weights that it meets are usually rounded as well.
        elif equation.primitive in FUSED or roundoff > FLOAT32:
            squared = roundoff**2
        outputs = map(Varying, jaxprs.bind(equation, list(map(plain, inputs))))
        return [counted(item, squared) if squared else item for item in outputs]

    operands = model.operands((x, *others))
    operands[len(model.numbers)] = Varying(operands[len(model.numbers)])
    return model.program.output.unflatten(map(plain, jaxprs.evaluate(model.program.jaxpr, operands, run, CALLS)))


@jax.custom_vjp
def _count(value: jax.Array, variance: jax.Array, weight: jax.Array) -> jax.Array:
    return value


def _count_backward(saved: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    value, weight = saved
    effect = value.astype(weight.dtype) * cotangent.astype(weight.dtype)
    return cotangent, weight * jnp.sum(jnp.where(jnp.isfinite(effect), effect, 0) ** 2), None


_count.defvjp(lambda value, variance, weight: (value, (value, weight)), _count_backward)


def _roundoff_of(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps) / 2 if jnp.issubdtype(dtype, jnp.floating) else 0.0


def _roundoff(equation: JaxprEqn) -> float:
    if equation.primitive is p.reduce_precision_p:
        return 2.0 ** -(equation.params["mantissa_bits"] + 1)
    return _roundoff_of(equation.outvars[0].aval.dtype) if equation.primitive in ARITHMETIC else 0.0


def _terms(equation: JaxprEqn) -> float:
    """How many values go into each entry of a sum or product."""
    first, result = equation.invars[0].aval, equation.outvars[0].aval
    if equation.primitive is p.dot_general_p:
        return math.prod(first.shape[axis] for axis in equation.params["dimension_numbers"][0][0])
    if equation.primitive is p.conv_general_dilated_p:
        kernel = equation.invars[1].aval
        return kernel.size / max(kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]], 1)
    if equation.primitive is p.cumsum_p:
        return first.shape[equation.params["axis"]]
    return math.prod(equation.params.get("window_dimensions", [first.size / max(result.size, 1)]))


def _is_reduced(equation: JaxprEqn) -> bool:
    if equation.primitive not in primitives.PRODUCTS or _roundoff(equation) != FLOAT32:
        return False
    return equation.params["precision"] not in (
        (jax.lax.Precision.HIGHEST,) * 2,
        jax.lax.DotAlgorithmPreset.F32_F32_F32,
    )


def _is_opaque(equation: JaxprEqn) -> bool:
    hidden = (*primitives.PRODUCTS, *primitives.SUMS, *primitives.callbacks())
    if equation.primitive in (*CALLS, *primitives.PRODUCTS, *primitives.SUMS):
        return False
    return any(part.primitive in hidden for part in jaxprs.within(equation))
