"""Finding the logits in what a model returns."""

from collections.abc import Mapping
from typing import Any


def logits_in(output: Any) -> Any:
    """Hugging Face's models, and some others, return an object or a dict that holds them."""
    return output["logits"] if isinstance(output, Mapping) and "logits" in output else getattr(output, "logits", output)
