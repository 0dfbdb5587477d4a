"""`minimal` against ALMA prox (Rony et al., 2023), on a small U-Net that labels the texture at each pixel."""

import functools

import numpy as np
import torch
from torch import nn

import cw_jax as cw
from experiments.benchmark import peers
from experiments.benchmark.measure import DEVICE, timed

SIDE, REGIONS, CLASSES, IGNORED, SHARE = 64, 6, 8, 255, 0.99
TRAINING_STEPS = 150
ATTACK, GOAL = cw.attacks.minimal("linf", passes=100), cw.goals.segmentation(SHARE, ignore=IGNORED)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def unit(inputs, outputs, stride=1):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())

        self.fine, self.head = unit(3, 16), nn.Sequential(unit(32, 16), nn.Conv2d(16, CLASSES, 1))
        coarse = unit(16, 32, 2), unit(32, 64, 2), unit(64, 64), unit(64, 64), unit(64, 16)
        self.coarse = nn.Sequential(*coarse, nn.Upsample(scale_factor=4))

    def forward(self, x):
        fine = self.fine(x)
        return self.head(torch.cat([fine, self.coarse(fine)], 1))


def scenes(count, random):
    """Regions of any colour, whose class is the angle and width of their stripes. Outlines are ignored, as in VOC."""
    grid = np.stack(np.indices((SIDE, SIDE)), -1)
    apart = np.linalg.norm(grid - random.uniform(0, SIDE, (count, REGIONS, 1, 1, 2)), axis=-1)
    own, (nearest, second) = (np.arange(count)[:, None, None], apart.argmin(1)), np.sort(apart, 1).swapaxes(0, 1)[:2]
    maps, colours = random.integers(CLASSES, size=(count, REGIONS))[own], random.uniform(0.3, 0.7, (count, REGIONS, 3))
    along = grid[..., 0] * np.cos(angle := np.pi * maps / 4) + grid[..., 1] * np.sin(angle)
    stripes = np.sin(along * (0.8 + 0.8 * (maps // 4)) + random.uniform(0, 7, (count, REGIONS))[own])
    x = np.moveaxis(colours[own], -1, 1) + 0.08 * stripes[:, None] + random.normal(0, 0.08, (count, 3, SIDE, SIDE))
    # ALMA prox fails on a batch unless each image has as many pixels that count.
    maps = np.where(second - nearest < np.quantile(second - nearest, 0.04, (1, 2), keepdims=True), IGNORED, maps)
    return torch.tensor(x.clip(0, 1), dtype=torch.float32, device=DEVICE), torch.tensor(maps, device=DEVICE)


def trained(steps):
    torch.manual_seed(0)
    random, net = np.random.default_rng(0), UNet().to(DEVICE)
    optimizer = torch.optim.Adam(net.parameters(), 5e-3)
    for _ in range(steps):
        x, maps = scenes(8, random)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), maps, ignore_index=IGNORED).backward()
        optimizer.step()
    return net.eval().requires_grad_(False)


def segmentation(bench):
    net, count = trained(round(TRAINING_STEPS * min(bench.scale, 1))), max(1, round(8 * bench.scale))
    x, maps = scenes(count, np.random.default_rng(1))
    for targeted in (False, True):
        # The target is the next scene's map.
        wanted = maps.roll(1, 0) if targeted else maps
        peer = peers.alma_prox(wanted != IGNORED, SHARE)
        ours = functools.partial(cw.run, ATTACK, net, x, goal=GOAL, **{"targets" if targeted else "labels": wanted})
        theirs = functools.partial(peer, net, x, wanted % IGNORED, targeted)
        # Both compile in their first call.
        ours(progress=False), peer(net, x, wanted % IGNORED, targeted, num_steps=20)
        (result, seconds), (found, its_seconds) = timed(functools.partial(ours, progress=False)), timed(theirs)
        our, its = (_distances(net, x, torch.as_tensor(one), wanted, targeted) for one in (result.x, found))
        both = np.isfinite(our) & np.isfinite(its)
        yield {
            "targeted": targeted,
            "inputs": count,
            "fooled: ours": np.isfinite(our).sum(),
            "theirs": np.isfinite(its).sum(),
            "ours smaller": np.sum(our < its),
            "mean × 255: ours": 255 * our[both].mean(),
            "its": 255 * its[both].mean(),
            "our seconds": seconds,
            "its time / ours": its_seconds / seconds,
        }


def _distances(net, x, found, wanted, targeted):
    found, counted = found.to(DEVICE), wanted != IGNORED
    met = ((net(found).argmax(1) == wanted) == targeted) & counted
    fooled = met.sum((1, 2)) >= SHARE * counted.sum((1, 2)).double() - 1e-3
    return torch.where(fooled, (found - x).abs().amax((1, 2, 3)), torch.inf).cpu().numpy()


SUITES = {"segmentation": segmentation}
