"""Faster float32 linear layers on a CPU.

PyTorch gives them to MKL, which is slow on AMD's CPUs with AVX-512. oneDNN, which it ships too, is twice as fast there.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_AMD = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
GAINS = _AMD and torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_PRODUCTS = 2_000_000  # a smaller layer is done before oneDNN has started


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")  # what torch.compile calls


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient.contiguous(), ctx.weight.T, None), None, None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Only a parameter is sure not to depend on the picture, and so to need no gradient.
    constant = type(weight) is nn.Parameter and (bias is None or type(bias) is nn.Parameter)
    plain = type(input) is Tensor and input.dtype == weight.dtype == torch.float32 and weight.ndim == 2
    if not (constant and plain and input.is_cpu and input.numel() * len(weight) >= MIN_PRODUCTS):
        return F.linear(input, weight, bias)
    rows, product = input.reshape(-1, input.shape[-1]), _Linear.apply if torch.is_grad_enabled() else _product
    return product(rows, weight, bias).view(*input.shape[:-1], -1)


class _FastLinear(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_linear if func is F.linear else func)(*args, **kwargs or {})


def fast_linear(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """For passes whose weights need no gradient: in this block, a linear layer's get none."""
    applies = GAINS and (device.type, dtype) == ("cpu", torch.float32) and not torch.is_autocast_enabled("cpu")
    return _FastLinear() if applies else nullcontext()
