"""The recommended attack: a `race` between candidates, each moved by `proximal` steps or, in L0, by `swaps` too."""

import math

from flax import struct

from cw_jax import norms
from cw_jax.attacks.minimal.flat import Flat
from cw_jax.attacks.minimal.proximal import Proximal
from cw_jax.attacks.minimal.race import Race, Stage
from cw_jax.attacks.minimal.relay import Relay
from cw_jax.attacks.minimal.swaps import Swaps
from cw_jax.core.arguments import require_choice, require_count
from cw_jax.core.engine import Method
from cw_jax.execution.attack import Attack, Task

# fmt: off
STEPS = {
    "l2": Proximal(
        size=2.4, opening_size=0.5, last_size=18.0, momentum=0.6, evening=0.1, last_evening=0.02,
        noise=0.9, noise_growth=0.4, tail=3.0, memory=0.0, trust=0.4, last_trust=0.05, overshoot=0.02,
    ),
    "linf": Proximal(
        size=0.8, opening_size=1.0, last_size=1.7, momentum=0.45, evening=0.9, last_evening=0.6,
        noise=1.0, noise_growth=0.5, tail=1.0, memory=0.0, trust=0.25, last_trust=0.05, overshoot=0.005,
    ),
    "l1": Proximal(
        size=2.4, opening_size=3.0, last_size=16.0, momentum=0.35, evening=0.75, last_evening=0.05,
        noise=0.8, noise_growth=0.0, tail=12.0, memory=0.5, trust=8.0, last_trust=0.05, overshoot=0.08,
    ),
    "l0": Proximal(
        size=0.16, opening_size=6.0, last_size=150.0, momentum=0.2, evening=0.7, last_evening=0.05,
        noise=0.03, noise_growth=0.0, tail=30.0, memory=0.6, trust=20.0, last_trust=0.2, overshoot=0.08,
    ),
}
# fmt: on
STAGES = {
    "l2": (Stage(1, 0.18, math.inf), Stage(0.55, 0.2, 1.6), Stage(0.25, 0.2, 1.2)),
    "linf": (Stage(1, 0.18, math.inf), Stage(0.55, 0.2, 1.6), Stage(0.25, 0.2, 1.2)),
    "l1": (Stage(1, 0.18, math.inf), Stage(0.5, 0.1, 1.2), Stage(0.3, 0.9, 1.8)),
    "l0": (Stage(1, 0.55, math.inf), Stage(0.6, 0.05, 1.6), Stage(0.4, 0.25, 4.0)),
}
SWAP_STAGES = (Stage(1, 0.18, math.inf), Stage(0.55, 0.15, 1.15), Stage(0.3, 0.06, 1.2))
DOUBT = {"l2": 1.4, "linf": 1.4, "l1": 1.0, "l0": 4.0, "swaps": 1.3}


class Minimal(Attack):
    name: str = struct.field(pytree_node=False)
    passes: int = struct.field(pytree_node=False)

    @property
    def norm(self) -> str:
        return self.name

    def __str__(self) -> str:
        return f"minimal({self.name!r}, passes={self.passes})"

    def method(self, task: Task) -> Method:
        def proximal(steps: int) -> Race:
            return Race.of(STEPS[self.name], STAGES[self.name], DOUBT[self.name], steps, task)

        steps = max(1, self.passes // task.draws)
        if self.name != "l0":
            return Flat(proximal(steps))
        # Swaps are best where gradients are honest, and proximal steps where they mislead.
        swaps = Race.of(Swaps(), SWAP_STAGES, DOUBT["swaps"], min(steps, max(100, steps // 3)), task)
        return Flat(Relay(swaps, proximal(steps - swaps.passes)) if steps > swaps.passes else swaps)


def minimal(norm: str = "l2", *, passes: int = 1000) -> Attack:
    """The closest adversarial examples that `passes` model evaluations per input can find.

    Args:
        norm: "l2", "linf", "l1" or "l0".
        passes: The budget for each input's search. 100 suits undefended models; the default is for defended ones.
    """
    return Minimal(require_choice("norm", norm, norms.NAMES), require_count("passes", passes))
