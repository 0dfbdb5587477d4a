"""Running one attack on one subject, ours or a peer's, and judging both in the same way."""

import copy
import dataclasses
import time

import jax
import numpy as np
import torch

import cw_jax as cw

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
ORDERS = {"l2": 2, "linf": np.inf, "l1": 1}
OPTIONS = {"progress": False, "channel_axis": None}  # The peers count values in L0, not pixels.


@dataclasses.dataclass
class Measurement:
    distance: np.ndarray
    passes: float
    seconds: float
    compile_seconds: float = 0.0

    def cells(self):
        found = np.isfinite(self.distance)
        return {
            "success": f"{found.mean():.0%}",
            "mean distance": self.distance[found].mean() if found.any() else np.nan,
            "passes": round(self.passes),
            "seconds": self.seconds,
            "compile": self.compile_seconds,
        }


class CompileClock:
    """Wall time during which JAX was tracing, lowering or compiling."""

    def __enter__(self):
        self.spans = []
        jax.monitoring.register_event_time_span_listener(self.note)
        return self

    def __exit__(self, *error):
        jax.monitoring.unregister_event_time_span_listener(self.note)

    def note(self, event, start, end, **details):
        if "/compile/" in event:
            self.spans.append((start, end))

    @property
    def seconds(self):
        total = reached = 0.0
        for start, end in sorted(self.spans):
            total, reached = total + max(end - max(start, reached), 0), max(end, reached)
        return total


def compile_ahead(attack, subject, targeted=False, **options):
    """A call that ends at once, with every goal already met."""
    met = {"targets" if targeted else "labels": (subject.predictions(subject.x) + (not targeted)) % 10}
    cw.run(attack, subject.flax, subject.x, **met, **OPTIONS | options)


def ours(attack, subject, targets=None, **options):
    """Time `cw.run`, with compiling apart."""
    with CompileClock() as clock:
        compile_ahead(attack, subject, targets is not None, **options)
    began = time.perf_counter()
    wanted = {"labels": subject.labels} if targets is None else {"targets": targets}
    result = cw.run(attack, subject.flax, subject.x, **wanted, **OPTIONS | options)
    seconds = time.perf_counter() - began
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # The precision that the result records.
        if not _fooled(subject, _tensor(result.x), targets)[result.success].all():
            raise AssertionError("A reported success does not hold on PyTorch's copy of the model.")
    if result.norm in ORDERS:
        delta = (result.x - subject.x).reshape(len(result.x), -1)[result.success]
        np.testing.assert_allclose(
            np.linalg.norm(delta, ORDERS[result.norm], axis=1), result.distance[result.success], 1e-4
        )
    return Measurement(result.distance, result.passes.mean(), seconds, clock.seconds)


def theirs(peer, norm, subject, targets=None):
    model, x = subject.torch.to(DEVICE), _tensor(subject.x)
    labels = torch.tensor(subject.labels if targets is None else targets, device=DEVICE).long()
    _forward_and_backward(model, x)
    rows = []
    with model[0].register_forward_pre_hook(lambda _, args: rows.append(len(args[0]))):
        began = time.perf_counter()
        adversarial = peer(model, x, labels, targets is not None).detach().cpu()
        seconds = time.perf_counter() - began
    delta = (adversarial - x.cpu()).flatten(1).numpy()
    # In L0, a peer is not charged for the dust that a change of variables leaves on every value.
    distance = np.sum(np.abs(delta) > 1e-4, 1) if norm == "l0" else np.linalg.norm(delta, ORDERS[norm], axis=1)
    distance = np.where(_fooled(subject, adversarial.to(DEVICE), targets), distance, np.inf)
    return Measurement(distance, sum(rows) / len(x), seconds)


def score(run, rivals):
    """The mean of distance over the least that any rival found, capped at 2."""
    envelope = np.min([rival.distance for rival in rivals], 0)
    return np.where(np.isfinite(run.distance), np.minimum(run.distance / envelope, 2), 2).mean()


def timed(function):
    began = time.perf_counter()
    return jax.block_until_ready(function()), time.perf_counter() - began


def pytorch_pass(module, images, memory_format):
    """Seconds for one input's logits and gradient, at the best batch size. `images` are NHWC."""
    model, times = copy.deepcopy(module).to(DEVICE, memory_format=memory_format), []
    large = images.shape[1] > 100
    sizes = (16, 32, 64, 128, 256) if DEVICE == "cpu" else (256, 1024, 4096)
    for size in sizes[:4] if large else sizes:
        x = _tensor(np.resize(images, (size // 16 if large else size, *images.shape[1:]))).to(
            memory_format=memory_format
        )
        times.append(np.median([_forward_and_backward(model, x) for _ in range(3 if large else 15)]) / len(x))
    return min(times)


def _forward_and_backward(model, x):
    began, x = time.perf_counter(), x.detach().requires_grad_()
    torch.autograd.grad(model(x)[:, 0].sum(), x)[0][0, 0, 0, 0].item()
    return time.perf_counter() - began


def _tensor(images):
    return torch.tensor(images, device=DEVICE).permute(0, 3, 1, 2).contiguous()


def _fooled(subject, adversarial, targets):
    predicted = subject.torch.to(DEVICE)(adversarial).argmax(1).cpu().numpy()
    return predicted != subject.labels if targets is None else predicted == targets
