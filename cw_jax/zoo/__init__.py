"""The paper's nets, their training, and the bundled weights and digits."""

from cw_jax.zoo.inception import inception_v3
from cw_jax.zoo.nets import PaperNet
from cw_jax.zoo.store import digits, load, save
from cw_jax.zoo.training import accuracy, distill, logits, train

__all__ = ["PaperNet", "accuracy", "digits", "distill", "inception_v3", "load", "logits", "save", "train"]
