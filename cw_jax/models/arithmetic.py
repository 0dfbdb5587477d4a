"""How coarsely a model rounds, which sets the margin that a success needs in order to hold when run again."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from cw_jax._jaxpr import jaxprs
from cw_jax._jaxpr.tracing import Traced

FLOAT32_ERROR = 2.0**-18  # 64 roundings: long sums taken in another order differ by several.
# Two roundings, since a search keeps the luckiest of many points.
TF32_ERROR = 2.0**-10
BFLOAT16_ERROR = 2.0**-7
PRODUCTS = ("dot_general", "conv_general_dilated")
ROUNDED = (*PRODUCTS, "add", "sub", "mul", "div", "convert_element_type")


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    declared_error: float
    default_products: bool
    logit_spacing: float

    def relative_error(self) -> jax.Array:
        """On the platform being compiled for: GPUs take default float32 products in TF32, and TPUs in bfloat16."""

        def at_least(error: float) -> np.float32:
            return np.float32(max(self.declared_error, error * self.default_products))

        return jax.lax.platform_dependent(
            cpu=lambda: at_least(0), tpu=lambda: at_least(BFLOAT16_ERROR), default=lambda: at_least(TF32_ERROR)
        )


def arithmetic_of(model: Traced, logit_dtype: np.dtype) -> Arithmetic:
    error, default_products = FLOAT32_ERROR, False
    for equation in jaxprs.equations(model.program.jaxpr):
        name = equation.primitive.name
        if name in ROUNDED and jnp.issubdtype(dtype := equation.outvars[0].aval.dtype, jnp.floating):
            error = max(error, float(jnp.finfo(dtype).eps))
        if name == "reduce_precision":
            error = max(error, 2.0 ** -equation.params["mantissa_bits"])
        if name in PRODUCTS:
            default_products |= equation.params["precision"] != (jax.lax.Precision.HIGHEST,) * 2
    return Arithmetic(error, default_products, float(jnp.finfo(logit_dtype).eps))
