"""Winograd's F(4, 3) along one axis (Lavin and Gray, 2016): six products for four rows in place of twelve.

Transforming one axis only keeps whole rows contiguous, so the transforms vectorise and stay cheap.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from cw_jax._jaxpr.cpu.storing import stored
from cw_jax._jaxpr.cpu.windows import pad_space

POINTS = (0, 1, -1, 2, -2)  # Where the polynomials are evaluated; the sixth point is infinity.


def winograd(x: jax.Array, kernel: jax.Array, convolve: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
    """The unpadded, stride-1 convolution by a kernel three rows high. `convolve` does kernels of one row."""
    rows = x.shape[1] - 2
    tiles = -(-rows // 4)
    x = pad_space(x, [(0, 4 * tiles - rows)] + [(0, 0)] * (x.ndim - 3))
    d = [x[:, start : start + 4 * tiles - 3 : 4] for start in range(6)]
    data = (
        4 * d[0] - 5 * d[2] + d[4],
        d[3] + d[4] - 4 * (d[1] + d[2]),
        d[4] - d[3] + 4 * (d[1] - d[2]),
        d[4] - d[2] + 2 * (d[3] - d[1]),
        d[4] - d[2] + 2 * (d[1] - d[3]),
        4 * d[1] - 5 * d[3] + d[5],
    )
    scales = (1 / 4, -1 / 6, -1 / 6, 1 / 24, 1 / 24)
    weights = [s * (kernel[0] + p * kernel[1] + p * p * kernel[2]) for p, s in zip(POINTS, scales, strict=True)]
    products = [convolve(part, weight[None]) for part, weight in zip(data, [*weights, kernel[2]], strict=True)]
    powers = [*([point**row for row in range(4)] for point in POINTS), [0, 0, 0, 1]]
    columns = np.array(powers, np.float32).reshape(6, 4, *[1] * (x.ndim - 2))
    y = functools.reduce(jnp.add, (part[:, :, None] * column for part, column in zip(products, columns, strict=True)))
    return stored(y).reshape(len(x), 4 * tiles, *y.shape[3:])[:, :rows]
