"""PyTorch operators that exist only to be recorded. `markers.py` and `exported.py` say what each becomes."""

from collections.abc import Callable
from typing import Any

import torch

from converters.frontends.torch.markers import NAMESPACE

_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")


def _define(schema: str, compute: Callable[..., Any], fake: Callable[..., Any] | None = None) -> Any:
    """`compute` runs when an export is checked against its module, and `fake` gives the shapes of the results."""
    name = schema.partition("(")[0]
    if not hasattr(getattr(torch.ops, NAMESPACE), name):  # a notebook may import this file again
        _LIBRARY.define(schema)
        _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{NAMESPACE}::{name}", fake or compute, lib=_LIBRARY)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


takes = torch.fx.node.has_side_effect(
    _define("takes(Tensor[] tensors, SymInt[] sizes, str description) -> ()", lambda *_: None)
)

returns = torch.fx.node.has_side_effect(
    _define("returns(Tensor[] tensors, SymInt[] sizes, str description, Tensor[] arguments) -> ()", lambda *_: None)
)

block_start = torch.fx.node.has_side_effect(_define("block_start(Tensor[] given, int key) -> ()", lambda *_: None))

block_end = torch.fx.node.has_side_effect(_define("block_end(Tensor[] results, int key) -> ()", lambda *_: None))

# Only `repeats.Interpreter` can compute this. The block may write to a buffer, so it must never be pruned.
repeats = torch.fx.node.has_side_effect(
    _define(
        "repeats(Tensor[] given, Tensor[] like, int key, str hidden) -> Tensor[]",
        lambda given, like, *_: [x.new_empty_strided(x.shape, x.stride()) for x in like],
    )
)

# Only the shape of its result is known here. `generate` computes it.
cached = _define(
    "cached(Tensor new, SymInt length) -> Tensor",
    lambda new, length: new.new_empty(*new.shape[:2], length, new.shape[3]),
)

# `ops/given_masks.py` explains these two. A check of an export runs them only with a mask of two axes, or with none.
padding_mask = _define(
    "padding_mask(Tensor? mask, Tensor like, SymInt batch, SymInt keys) -> Tensor",
    lambda mask, like, *size: like.new_ones(size, dtype=torch.bool) if mask is None else mask != 0,
    lambda mask, like, *size: like.new_empty(size, dtype=torch.bool),
)


def _within_documents(built: Any, mask: Any, positions: Any) -> Any:
    if mask is not None or positions is None:
        return built.clone()
    documents = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(1)[:, None, None]
    hidden = torch.finfo(built.dtype).min if built.is_floating_point() else False
    return built.masked_fill(documents.mT != documents, hidden)


chosen_mask = _define(
    "chosen_mask(Tensor built, Tensor? mask, Tensor? positions) -> Tensor",
    _within_documents,
    lambda built, *_: built.new_empty(built.shape),
)


def _check_fixed(x: Any, values: list[int], shape: list[int], inputs: str, is_strict: bool) -> Any:
    if is_strict and (list(x.shape) != shape or x.ravel().tolist() != values):
        raise ValueError(f"`{inputs}` has other values than in the example")
    return x.clone()


fixed = torch.fx.node.has_side_effect(
    _define(
        "fixed(Tensor x, int[] values, int[] shape, str inputs, bool is_strict) -> Tensor",
        _check_fixed,
        lambda x, *_: torch.empty_like(x),
    )
)

# The converted model returns the list of this tensor's rows.
as_list = _define("as_list(Tensor x) -> Tensor", torch.clone)

# `derivatives.py` explains these five, and computes them.
requires_grad = torch.fx.node.has_side_effect(_define("requires_grad(Tensor x) -> ()", lambda x: None))

variable = _define("variable(Tensor x) -> Tensor", torch.clone)


def _transform(name: str, shapes: Callable[..., list]) -> Any:
    def refuse(*_: Any) -> None:
        raise NotImplementedError(name)

    return _define(f"{name}(Tensor[] outputs, Tensor[] inputs, Tensor[] given) -> Tensor[]", refuse, shapes)


vjp = _transform("vjp", lambda outputs, inputs, _: [x.new_empty(x.shape) for x in inputs])
jvp = _transform("jvp", lambda outputs, *_: [y.new_empty(y.shape) for y in outputs])
vmap = _transform("vmap", lambda outputs, _, given: [y.new_empty(given[0].shape[0], *y.shape) for y in outputs])

function_input = _define("function_input(Tensor x) -> Tensor", torch.clone)

backward_start = _define(
    "backward_start(Tensor[] outputs) -> Tensor[]", lambda outputs: [torch.zeros_like(y) for y in outputs]
)

backward_end = _define(
    "backward_end(Tensor[] cotangents, Tensor[] outputs, Tensor[] inputs, Tensor[] gradients, bool is_complete)"
    " -> Tensor[]",
    lambda cotangents, outputs, *rest: [y.clone() for y in outputs],
)


def _unknown_size() -> Any:
    return torch.library.get_ctx().new_dynamic_size(min=1)


def _packed_shapes(x: Any, lengths: Any, batch_first: bool) -> tuple[Any, Any]:
    return x.new_empty(_unknown_size(), *x.shape[2:]), torch.empty(_unknown_size(), dtype=torch.int64)


pack = _define(
    "pack(Tensor x, Tensor lengths, bool batch_first) -> (Tensor, Tensor)",
    lambda x, lengths, batch_first: torch._pack_padded_sequence(x, lengths.cpu(), batch_first),
    _packed_shapes,
)


def _padded_shapes(data: Any, batch_sizes: Any, batch_first: bool, value: float, steps: Any, batch: Any) -> tuple:
    steps = _unknown_size() if isinstance(steps, int) and not steps else steps
    leading = (batch, steps) if batch_first else (steps, batch)
    return data.new_empty(*leading, *data.shape[1:]), batch_sizes.new_empty(batch)


pad = _define(
    "pad(Tensor data, Tensor batch_sizes, bool batch_first, Scalar value, SymInt steps, SymInt batch)"
    " -> (Tensor, Tensor)",
    lambda *args: tuple(y.contiguous() for y in torch._pad_packed_sequence(*args[:-1])),
    _padded_shapes,
)


def _recur(kind: str, data: Any, batch_sizes: Any, state: list, *options: Any) -> list:
    return list(getattr(torch, kind)(data, batch_sizes, state if kind == "lstm" else state[0], *options[:-1]))


def _recurrence_shapes(kind: str, data: Any, batch_sizes: Any, state: list, *options: Any) -> list:
    *_, is_bidirectional, _batch_first = options
    return [data.new_empty(data.shape[0], state[0].shape[2] * (1 + is_bidirectional)), *map(torch.empty_like, state)]


recurrence = _define(
    "recurrence(str kind, Tensor data, Tensor batch_sizes, Tensor[] state, Tensor[] params, bool has_biases,"
    " int num_layers, float dropout, bool train, bool bidirectional, bool batch_first) -> Tensor[]",
    _recur,
    _recurrence_shapes,
)


def _ctc_shape(log_probs: Any, *rest: Any) -> Any:
    *_, reduction, _zero_infinity = rest
    return log_probs.new_empty(() if reduction else log_probs.shape[1:-1])


# ATen's own reads the lengths to learn its shapes.
ctc_loss = _define(
    "ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank, int reduction,"
    " bool zero_infinity) -> Tensor",
    torch.ctc_loss,
    _ctc_shape,
)

# ATen's own fixes its number of steps.
linspace = _define(
    "linspace(float start, float end, SymInt steps, *, ScalarType? dtype=None) -> Tensor",
    torch.linspace,
    lambda start, end, steps, dtype=None: torch.empty(steps, dtype=dtype),
)

# ATen's own can be exported only in bfloat16.
grouped_mm = _define(
    "grouped_mm(Tensor x, Tensor matrices, Tensor offs) -> Tensor",
    lambda x, matrices, offs: torch._grouped_mm(x, matrices, offs),
    lambda x, matrices, offs: x.new_empty(x.shape[0], matrices.shape[2]),
)
