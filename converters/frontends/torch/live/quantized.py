"""Works around the quantised layers that `torch.export` cannot follow."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from converters.common.caveats import Caveat
from converters.common.errors import ConversionError
from converters.frontends.torch.live.exporting import cause_of, copy_of
from converters.frontends.torch.live.inputs import Example
from converters.frontends.torch.quantized import FIXED_RANGE


def has_packed_weights(module: Any) -> bool:
    """Only TorchScript can record the parameters of dynamically quantised layers."""
    values = (value for inner in module.modules() for value in vars(inner).values())
    return any(isinstance(value, torch.ScriptObject) and "quantized" in _class_of(value) for value in values)


def traced(module: Any, example: Example) -> Any:
    twin = copy_of(module).eval()
    try:
        return torch.jit.trace(twin, example_kwarg_inputs=example.by_name, check_trace=False, strict=False)
    except Exception as error:
        raise ConversionError(
            f"A model with dynamically quantised layers is captured by `torch.jit.trace`, but {cause_of(error)}. "
            "Pass the result of `torch.jit.script` instead, or the float model."
        ) from error


def _class_of(packed: Any) -> str:
    return packed._type().qualified_name().replace("rnn.CellParams", "quantized.CellParams")


def _rounding_of(inner: Any) -> Callable[[Any], Any]:
    """What a `FakeQuantize` does now, without its observer and its branches."""
    limits = inner.activation_post_process.quant_min, inner.activation_post_process.quant_max
    if not inner.fake_quant_enabled:
        return lambda x: x
    if inner.is_per_channel:
        return lambda x: torch.fake_quantize_per_channel_affine(
            x, inner.scale, inner.zero_point, inner.ch_axis, *limits
        )
    step, zero_point = inner.scale.item(), inner.zero_point.item()  # the exporter lacks the form that takes tensors
    return lambda x: torch.fake_quantize_per_tensor_affine(x, step, zero_point, *limits)


@contextlib.contextmanager
def fixed_ranges(module: Any) -> Iterator[list[Caveat]]:
    """`FakeQuantize` branches on its buffers, whose values the exporter hides. So they are read beforehand."""
    plain = torch.ao.quantization.FakeQuantize
    found = {
        path: inner for path, inner in module.named_modules() if getattr(type(inner), "forward", None) is plain.forward
    }
    observing = [path for path, inner in found.items() if type(inner) is plain and inner.observer_enabled.any()]
    with contextlib.ExitStack() as patches:
        for inner in found.values():
            patches.enter_context(mock.patch.object(inner, "forward", _rounding_of(inner)))
        yield [Caveat((path,), FIXED_RANGE) for path in observing]
