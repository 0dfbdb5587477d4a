"""Recording the operations of a forward pass, below autocast and TorchScript, and what they tell of the module."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

FLOAT64_BITS, TF32_BITS, BFLOAT16_BITS = 52, 10, 7
DYNAMIC_INT8_BITS = 7  # Activations are rounded on a scale that depends on the rest of the batch.
MATRIX_PRODUCTS = {"mm", "bmm", "addmm", "addbmm", "baddbmm", "_addmm_activation", "linear", "matmul"}


class Operation(NamedTuple):
    name: str  # Such as "aten::addmm".
    mantissa_bits: int
    narrow: bool  # It gives half precision, or takes its products in bfloat16.
    values: int  # In its results.
    random: bool
    dropout: bool
    updates_statistics: bool
    quantised: bool


class Recorder(TorchDispatchMode):
    """Lists the operations run on this thread, and passes each tensor to `before_write` before one changes it."""

    supports_higher_order_operators = True

    def __init__(self, before_write: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self.before_write = before_write
        self.operations: list[Operation] = []

    def __torch_dispatch__(
        self, func: torch._ops.OpOverload, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        args = with_tensor_constants(func, args)
        if func.is_view:
            return func(*args, **kwargs)
        name, parameters = func._schema.name, func._schema.arguments
        given = {parameter.name: parameter.default_value for parameter in parameters}
        given |= dict(zip(given, args, strict=False)) | kwargs
        written = [given[part.name] for part in parameters if part.alias_info and part.alias_info.is_write]
        # Batch norm's schema does not admit that it writes to its statistics.
        statistics = _tensors([given.get("running_mean"), given.get("running_var")] if given.get("training") else [])
        for tensor in _tensors(written) + statistics:
            self.before_write(tensor)

        output = func(*args, **kwargs)

        results = _tensors(output)
        # Fused attention and recurrent layers are tagged as random even when their dropout is off.
        rate = given.get("dropout_p", given.get("dropout", given.get("p") if "dropout" in name else None))
        random = torch.Tag.nondeterministic_seeded in func.tags and rate != 0 and given.get("train") is not False
        bits = min((_mantissa_bits(name, result) for result in results), default=FLOAT64_BITS)
        self.operations.append(
            Operation(
                name,
                bits,
                bits < TF32_BITS or any(result.dtype == torch.float16 for result in results),
                sum(result.numel() for result in results),
                random,
                dropout=random and (rate is not None or "bernoulli" in name),
                updates_statistics=bool(statistics),
                quantised=_is_dynamic_int8(name) or any(result.is_quantized for result in results),
            )
        )
        return output


def with_tensor_constants(func: torch._ops.OpOverload, args: tuple) -> tuple:
    """The constants of traced TorchScript arrive as Python numbers, which few operators take back as tensors."""
    if torch._C._should_allow_numbers_as_tensors(func._schema.name.partition("::")[2]):
        return args
    return tuple(
        torch.as_tensor(np.array(arg)) if isinstance(arg, int | float) and str(parameter.type) == "Tensor" else arg
        for arg, parameter in zip(args, func._schema.arguments, strict=False)
    )


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_dynamic_int8(name: str) -> bool:
    return "quantized" in name and name.endswith(("_dynamic", "_lstm", "_gru"))


def _mantissa_bits(name: str, result: torch.Tensor) -> int:
    if not result.is_floating_point():
        return FLOAT64_BITS
    if _is_dynamic_int8(name):
        return DYNAMIC_INT8_BITS
    if result.dtype == torch.float32 and (bits := reduced_float32_bits(name, result.device.type)):
        return bits
    return round(-math.log2(torch.finfo(result.dtype).eps))


def reduced_float32_bits(name: str, device_type: str) -> int | None:
    """The mantissa of a float32 product, if PyTorch's settings let this device take it in a narrower type."""
    name = name.partition("::")[2]
    product = name in MATRIX_PRODUCTS or "attention" in name or "transformer" in name
    kind = "conv" if "convolution" in name else "rnn" if "rnn" in name else "matmul" if product else None
    if kind is None:
        return None
    backends = torch.backends
    if device_type == "cuda":
        if not hasattr(backends, "fp32_precision"):  # Before PyTorch 2.9.
            return TF32_BITS if (backends.cuda.matmul if product else backends.cudnn).allow_tf32 else None
        return (
            TF32_BITS if getattr(backends.cuda if product else backends.cudnn, kind).fp32_precision == "tf32" else None
        )
    if device_type == "cpu" and hasattr(backends, "fp32_precision") and backends.mkldnn.is_available():
        allowed = getattr(backends.mkldnn, kind).fp32_precision == "bf16"
        return BFLOAT16_BITS if allowed and torch.ops.mkldnn._is_mkldnn_bf16_supported() else None
    return None
