"""Records an `autograd.Function` with its backward pass, where the exporter would keep only the forward one."""

from typing import Any

import torch
from torch.autograd.function import Function, FunctionCtx
from torch.utils.checkpoint import CheckpointFunction

from converters.frontends.torch.live import operators


class _Context(FunctionCtx):
    """PyTorch's own gives back the saved tensors only inside a real backward pass."""

    to_save: tuple = ()
    non_differentiable: tuple = ()
    dirty_tensors: tuple = ()
    output_grad_dtypes = None

    def __init__(self, args: tuple) -> None:
        self.needs_input_grad = tuple(map(_is_float, args))

    @property
    def saved_tensors(self) -> tuple:
        return self.to_save

    saved_variables = saved_tensors


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def conjugated(gradient: torch.Tensor) -> torch.Tensor:
    """JAX's gradients are the complex conjugates of PyTorch's."""
    return gradient.conj() if gradient.is_complex() else gradient


def record_function(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `cls.forward`, and gets the same arguments."""
    if cls is CheckpointFunction:  # it only saves memory
        _, function, _preserves_random_state, *operands = args
        return function(*operands)
    if cls.__module__ == CheckpointFunction.__module__:  # it only keeps the inputs of the other kind of checkpoint
        return cls.forward(*args, **kwargs)

    takes_context = cls.setup_context is Function.setup_context
    given = args[1:] if takes_context else args
    context = _Context(given)
    # The gradients go to copies, because the forward pass may write to its inputs.
    inputs = [operators.function_input(x) if _is_float(x) else None for x in given]
    if takes_context:
        returned = cls.forward(context, *given, **kwargs)
        args[0].mark_dirty(*context.dirty_tensors)
    else:
        returned = cls.forward(*given, **kwargs)
        cls.setup_context(context, (*given, *kwargs.values()), returned)

    results = list(returned) if isinstance(returned, tuple) else [returned]
    constant = [index for index, y in enumerate(results) if any(y is other for other in context.non_differentiable)]
    varying = [index for index, y in enumerate(results) if _is_float(y) and index not in constant]
    for index in constant:
        results[index] = results[index].detach()
    _detach_intermediates(context, [*given, *results])
    if varying:
        finished = _record_backward(cls, context, inputs, results, varying)
        for index, y in zip(varying, finished, strict=True):
            is_written = any(results[index] is dirty for dirty in context.dirty_tensors)
            results[index] = results[index].copy_(y) if is_written else y
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _detach_intermediates(context: _Context, ends: list[Any]) -> None:
    """PyTorch runs `forward` without gradients, so a second derivative passes only through its inputs and results."""

    def as_saved(value: Any) -> Any:
        return value.detach() if _is_float(value) and not any(value is end for end in ends) else value

    context.to_save = tuple(map(as_saved, context.to_save))
    for name, value in list(vars(context).items()):
        setattr(context, name, as_saved(value))


def _record_backward(cls: Any, context: _Context, inputs: list, results: list, varying: list[int]) -> list:
    """Returns the `varying` results, as the tensors that have this backward pass."""
    outputs = [results[index] for index in varying]
    cotangents = operators.backward_start([y.detach() for y in outputs])
    given = [torch.zeros_like(y) if isinstance(y, torch.Tensor) else None for y in results]
    for index, cotangent in zip(varying, cotangents, strict=True):
        given[index] = conjugated(cotangent)
    try:
        backward = cls.vjp if cls.backward is Function.backward else cls.backward
        returned = backward(context, *given)
        pairs = zip(inputs, returned if isinstance(returned, tuple) else [returned], strict=False)
        reached = [(x, gradient.sum_to_size(x.shape)) for x, gradient in pairs if not (x is None or gradient is None)]
    except Exception:  # it may use NumPy, or branch on values
        return operators.backward_end(cotangents, outputs, [x for x in inputs if x is not None], [], False)
    gradients = [conjugated(gradient) for x, gradient in reached]
    return operators.backward_end(cotangents, outputs, [x for x, _ in reached], gradients, True)
