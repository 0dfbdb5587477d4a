"""Inception v3 (Szegedy et al., 2016), the paper's ImageNet classifier, with torchvision's weights."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

HUB_NAME = "timm/inception_v3.tv_in1k"
BATCH_NORM_EPSILON = 1e-3


class InceptionV3(nnx.Module):
    """Takes NHWC images in [0, 1], normally 299 × 299, and returns 1,000 logits.

    `weights` are named and laid out as in PyTorch. Each batch norm is folded into its convolution.
    """

    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        self.layers = nnx.Dict(
            {"fc": nnx.Param((jnp.asarray(weights["fc.weight"].T), jnp.asarray(weights["fc.bias"])))}
        )
        for name in (key.removesuffix(".conv.weight") for key in weights if key.endswith(".conv.weight")):
            gain, bias, mean, variance = (
                weights[f"{name}.bn.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
            )
            gain = gain / np.sqrt(variance + BATCH_NORM_EPSILON)
            kernel = weights[f"{name}.conv.weight"].transpose(2, 3, 1, 0) * gain
            self.layers[name] = nnx.Param((jnp.asarray(kernel), jnp.asarray(bias - mean * gain)))

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self._conv("Conv2d_1a_3x3", 2 * x - 1, "VALID", stride=2)
        x = _max_pool(self._conv("Conv2d_2b_3x3", self._conv("Conv2d_2a_3x3", x, "VALID")))
        x = _max_pool(self._conv("Conv2d_4a_3x3", self._conv("Conv2d_3b_1x1", x), "VALID"))
        for block in ("5b", "5c", "5d"):
            x = self._mix(block, x, self._branch(block, "5x5", x, 2), self._branch(block, "3x3dbl", x, 3))
        narrow = self._conv("Mixed_6a.branch3x3", x, "VALID", stride=2)
        x = jnp.concatenate([narrow, self._reducing("6a", "3x3dbl", x, 3), _max_pool(x)], -1)
        for block in ("6b", "6c", "6d", "6e"):
            x = self._mix(block, x, self._branch(block, "7x7", x, 3), self._branch(block, "7x7dbl", x, 5))
        x = jnp.concatenate([self._reducing("7a", "3x3", x, 2), self._reducing("7a", "7x7x3", x, 4), _max_pool(x)], -1)
        for block in ("7b", "7c"):
            x = self._mix(block, x, *self._forking(block, "3x3", x, 2), *self._forking(block, "3x3dbl", x, 3))
        kernel, bias = self.layers["fc"].get_value()
        return x.mean((1, 2)) @ kernel + bias

    def _conv(self, name: str, x: jax.Array, padding: str = "SAME", stride: int = 1) -> jax.Array:
        kernel, bias = self.layers[name].get_value()
        layout = ("NHWC", "HWIO", "NHWC")
        return nnx.relu(jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, layout) + bias)

    def _branch(self, block: str, name: str, x: jax.Array, depth: int) -> jax.Array:
        for layer in range(1, depth + 1):
            x = self._conv(f"Mixed_{block}.branch{name}_{layer}", x)
        return x

    def _reducing(self, block: str, name: str, x: jax.Array, depth: int) -> jax.Array:
        """A branch whose last layer halves the grid."""
        return self._conv(f"Mixed_{block}.branch{name}_{depth}", self._branch(block, name, x, depth - 1), "VALID", 2)

    def _forking(self, block: str, name: str, x: jax.Array, depth: int) -> list[jax.Array]:
        """A branch whose last layer is a row filter beside a column filter."""
        x = self._branch(block, name, x, depth - 1)
        return [self._conv(f"Mixed_{block}.branch{name}_{depth}{fork}", x) for fork in "ab"]

    def _mix(self, block: str, x: jax.Array, *branches: jax.Array) -> jax.Array:
        # Averaging commutes with the 1 × 1 convolution, and is cheaper on its fewer channels.
        kernel, bias = self.layers[f"Mixed_{block}.branch_pool"].get_value()
        pooled = nnx.relu(nnx.avg_pool(x @ kernel[0, 0], (3, 3), padding="SAME") + bias)
        return jnp.concatenate([self._conv(f"Mixed_{block}.branch1x1", x), *branches, pooled], -1)


def inception_v3(weights: str | os.PathLike[str] | None = None) -> InceptionV3:
    """The pretrained ImageNet classifier. It needs the `hub` extra.

    Args:
        weights: A copy of the safetensors file of `timm/inception_v3.tv_in1k`. By default it is downloaded from the
            Hugging Face hub (95 MB).

    Returns:
        The net, which maps NHWC images in [0, 1], normally 299 × 299, to 1,000 logits.

    Example:
        >>> net = cw.zoo.inception_v3()
        >>> jax.eval_shape(lambda x: net(x), jnp.zeros((1, 299, 299, 3))).shape
        (1, 1000)
    """
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file
    except ImportError as error:
        raise ImportError("To load Inception v3, install cw_jax's hub extra.") from error
    arrays: dict[str, np.ndarray] = load_file(weights or hf_hub_download(HUB_NAME, "model.safetensors"))
    return InceptionV3({name: array for name, array in arrays.items() if not name.startswith("Aux")})


def _max_pool(x: jax.Array) -> jax.Array:
    return nnx.max_pool(x, (3, 3), (2, 2))
