"""Counts the multiplications that a PyTorch module's training step needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class _Counter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.total = 0.0

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (functional.linear, torch.addmm):
            x, weight = args[:2] if func is functional.linear else args[1:3]
            self._add_rows(result, weight.numel() * _passes(x, weight))
        elif func in (torch.matmul, torch.Tensor.matmul):
            self.total += result.numel() * args[0].shape[-1] * _passes(*args)
        elif func in (torch.conv1d, torch.conv2d):
            x, weight, _, stride, *_ = args
            suits_winograd = weight.shape[2:] == (3, 3) and weight.shape[1] > 1 and tuple(stride) == (1, 1)
            self.total += result.numel() * weight[0].numel() * _passes(x, weight) / (4 if suits_winograd else 1)
        elif func is functional.scaled_dot_product_attention:
            mask, (keys, depth) = kwargs.get("attn_mask"), args[1].shape[-2:]
            visible = 0.5 if kwargs.get("is_causal") else 1 if mask is None else mask.float().mean().item()
            self._add_rows(result, 3 * 2 * keys * visible * depth)  # the scores, and the sum of the values
        elif func is functional.multi_head_attention_forward:
            x, (length, _, width) = args[0], args[0].shape
            self.total += x.numel() * (3 * (4 * width + 2 * length) - 3 * width * (not x.requires_grad))
        elif func in (torch.lstm, torch.gru):
            x, weights = args[0], [weight for weight in args[2] if weight.ndim == 2]
            for_each_step = 3 * sum(map(torch.numel, weights)) - weights[0].numel() * (not x.requires_grad)
            self.total += x[..., 0].numel() * for_each_step
        return result

    def _add_rows(self, result: torch.Tensor, for_each_row: float) -> None:
        def add(gradient: torch.Tensor) -> None:
            self.total += for_each_row * int(gradient.any(-1).sum())

        if result.requires_grad:
            result.register_hook(add)
        else:
            self.total += for_each_row * result[..., 0].numel()


def _passes(*operands: torch.Tensor) -> int:
    """A product counts once for its result, and once more for each operand that gets a gradient."""
    return 1 + sum(operand.requires_grad for operand in operands)


def count_multiplications(forward: Callable[[], torch.Tensor]) -> float:
    """Of `forward` and its backward pass. A row whose gradient is zero has no effect, and is not counted.

    Winograd's F(4x4, 3x3) needs a quarter of a convolution's multiplications. Nothing that a kernel computes twice, or
    pads, is counted.
    """
    with _Counter() as counter:
        result = forward()
    result.backward(torch.randn_like(result))
    return counter.total
