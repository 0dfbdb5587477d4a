"""An image classifier from the Hugging Face hub, with its own preprocessing."""

import numpy as np
import torch
import transformers
from PIL import Image

from cw_jax.core.threat import BRIGHTEST


class HubModel(torch.nn.Module):
    """From NCHW images in [0, 1] to logits."""

    black: torch.Tensor
    white: torch.Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        self.__name__ = name
        safely = {"trust_remote_code": False}
        self.net = transformers.AutoModelForImageClassification.from_pretrained(name, use_safetensors=True, **safely)
        self.processor = transformers.AutoImageProcessor.from_pretrained(name, **safely)
        self.class_names = [label for _, label in sorted(self.net.config.id2label.items())]
        # Processors state their normalisation in many ways, but all show it on these two images.
        for colour in ("black", "white"):
            self.register_buffer(colour, self._processed(Image.new("RGB", (256, 256), colour))[:, :1, :1].clone())
        self.float().eval()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(self.black + (self.white - self.black) * x).logits

    def crop(self, image: Image.Image) -> Image.Image:
        """The model's own resize and crop, without its normalisation."""
        black, white = self.black.cpu(), self.white.cpu()
        levels = BRIGHTEST * (self._processed(image.convert("RGB")) - black) / (white - black)
        return Image.fromarray(np.uint8(levels.round().clip(0, BRIGHTEST).permute(1, 2, 0)))

    def _processed(self, image: Image.Image) -> torch.Tensor:
        return self.processor(image, return_tensors="pt")["pixel_values"][0]
