"""PyTorch modules as models. PyTorch is optional, so the rest of this package is imported on first use."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax

if TYPE_CHECKING:
    import torch


def from_torch(module: "torch.nn.Module", *, translate: bool = True) -> Callable[..., jax.Array]:
    """A PyTorch module as a model. Inputs keep their layout, so images are usually NCHW.

    Every call takes a bare module too. This is for use inside a function of your own, and for `translate`.

    An attack searches on a translation into JAX, and takes its verdict from the module. If there is no translation, or
    outside an attack, the module itself runs, under the `torch.autocast` in force. Its current weights are used.

    Args:
        module: From a batch to logits or probabilities, in evaluation mode. It may be TorchScript.
        translate: If false, the search too runs the module itself. That starts sooner, but each pass is slower, and
            hidden gradients stay hidden.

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

    return TorchModel(module, translate)
