"""The attacks. Each builder returns an `Attack`."""

from cw_jax.attacks.carlini_wagner.l0 import l0
from cw_jax.attacks.carlini_wagner.l2 import l2, l2_authors
from cw_jax.attacks.carlini_wagner.linf import linf
from cw_jax.attacks.minimal import minimal
from cw_jax.attacks.within import within

__all__ = ["l0", "l2", "l2_authors", "linf", "minimal", "within"]
