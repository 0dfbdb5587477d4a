"""The five older attacks that the paper compares with. They take the same call as the others.

With `probabilities=True`, each differentiates the float32 softmax, as the paper's versions did. Its gradient is
exactly zero on a distilled net, which is why they failed there.
"""

from cw_jax.baselines.deepfool import deepfool
from cw_jax.baselines.fgs import fgs
from cw_jax.baselines.igs import igs
from cw_jax.baselines.jsma import jsma
from cw_jax.baselines.lbfgs import lbfgs

__all__ = ["deepfool", "fgs", "igs", "jsma", "lbfgs"]
