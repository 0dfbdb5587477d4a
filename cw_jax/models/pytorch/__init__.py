"""PyTorch modules as models. PyTorch is optional, so the rest of this package is imported on first use."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax

if TYPE_CHECKING:
    import torch


def from_torch(module: "torch.nn.Module") -> Callable[[jax.typing.ArrayLike], jax.Array]:
    """A PyTorch module as a model. Inputs keep their layout, so images are usually NCHW.

    The module runs in PyTorch, on its own device and with its current weights, once for each gradient. It runs under
    the `torch.autocast` in force where the attack is called. If it has no gradient, as an int8 module has none, the
    model can be called, but needs `cw.models.bpda` to be attacked.

    Args:
        module: From a batch to one tensor of logits or probabilities, in evaluation mode. It may be TorchScript.

    Returns:
        A function from a batch to its logits, which JAX can compile, vmap and differentiate in reverse mode.

    Example:
        >>> import torch
        >>> module = torch.nn.Linear(2, 2, bias=False).eval()
        >>> module.weight.data = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> model = cw.models.from_torch(module)
        >>> print(model(np.ones((1, 2))))
        [[3. 7.]]
        >>> print(jax.grad(lambda x: model(x)[0, 1])(jnp.ones((1, 2))))
        [[3. 4.]]
    """
    from cw_jax.models.pytorch.model import TorchModel

    return TorchModel(module)
