"""Finding the logits in what a model returns."""

from collections.abc import Mapping
from typing import Any


def logits_in(output: Any) -> Any:
    """Hugging Face's models return an object or a dict that holds them, and torchvision's segmentation nets "out"."""
    if isinstance(output, Mapping):
        return next((output[key] for key in ("logits", "out") if key in output), output)
    return getattr(output, "logits", output)
