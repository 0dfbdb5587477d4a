"""The paper's nets, their training, and the bundled weights and digits."""

from cw_jax.zoo.nets import PaperNet
from cw_jax.zoo.store import digits, load
from cw_jax.zoo.training import distill, train

__all__ = ["PaperNet", "digits", "distill", "load", "train"]
