"""What a report calls a model and its data, where the user gave no names."""

import numpy as np

from cw_jax.core.threat import BRIGHTEST, Threat
from cw_jax.files.blocks import blocks
from cw_jax.files.image_batches import are_images

# Where our wrappers, partial functions and bound methods keep what they wrap.
INNER = ("logits", "module", "predict", "func", "__wrapped__", "__self__")


def model_name(model: object) -> str:
    if type(model).__module__.startswith(("cw_jax.models", "functools", "builtins")):
        for inner in (getattr(model, name) for name in INNER if hasattr(model, name)):
            return model_name(inner)
    name = getattr(model, "__name__", type(model).__name__)
    return "a function" if name == "<lambda>" else name


def data_name(x: np.ndarray) -> str:
    return f"{x.dtype} inputs of shape {' × '.join(map(str, x.shape[1:])) or 1}"


def is_eight_bit(x: np.ndarray, threat: Threat) -> bool:
    """Whether these are images from 0 to 1, in steps of 1/255."""
    if not are_images(x) or threat.integer or np.any(threat.low != 0) or np.any(threat.high != 1):
        return False
    levels = next(blocks(x))[1].astype(np.float32) * BRIGHTEST
    return bool(np.abs(levels - levels.round()).max() < 0.1)
