"""Attack an image classifier from the Hugging Face hub, on your own photos. Needs torch and transformers."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

import cw_jax as cw


class Classifier(torch.nn.Module):
    """From raw 8-bit pixels to logits, so that distances are in levels and results can be saved."""

    def __init__(self, name):
        super().__init__()
        self.net = AutoModelForImageClassification.from_pretrained(name, use_safetensors=True)
        settings = json.loads(Path(hf_hub_download(name, "preprocessor_config.json")).read_text())
        self.register_buffer("mean", torch.tensor(settings["image_mean"]))
        self.register_buffer("std", torch.tensor(settings["image_std"]))

    def forward(self, x):
        return self.net(((x / 255 - self.mean) / self.std).permute(0, 3, 1, 2)).logits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as microsoft/resnet-50 or google/vit-base-patch16-224")
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--norm", default="l2")
    parser.add_argument("--passes", type=int, default=100)
    arguments = parser.parse_args()
    module = Classifier(arguments.model).eval()
    x = np.stack([ImageOps.fit(Image.open(path).convert("RGB"), (224, 224)) for path in arguments.photos])
    result = cw.run(cw.attacks.minimal(arguments.norm, passes=arguments.passes), cw.models.from_torch(module), x)
    print(result)
    names = module.net.config.id2label
    for path, before, after in zip(arguments.photos, result.label, result.prediction, strict=True):
        print(f"{path}: {names[before]} → {names[after]}")


if __name__ == "__main__":
    main()
