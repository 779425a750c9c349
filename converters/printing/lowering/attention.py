"""Rules for attention, for its masks, and for the loss of an output layer."""

import math
from collections.abc import Callable
from typing import Any

from flax import nnx

from converters.graph.builder import KEEP
from converters.graph.dataflow import arguments, number
from converters.graph.nodes import Argument, Callee, Items, Node, Rate, Training
from converters.graph.variables import Member
from converters.layers import Dropout, TiedLinear
from converters.layers.wrappers import Wrapper
from converters.ops.spelled_attention import MATMUL, SOFTMAXES
from converters.printing.lowering.numbers import plain
from converters.printing.lowering.rewriter import Rewriter, rule
from converters.printing.lowering.types import WHOLE, Type, tensor
from converters.printing.syntax import LOWEST

_HEADS = (0, 2, 1, 3)
"""Between PyTorch's order of the axes and JAX's."""
_HIDING = -1e30
"""A score below this hides its key."""
_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}


@rule("fusedops.attention_mask")
def attention_mask(
    b: Rewriter, values: Argument, size: Argument, *, first_offset: Argument = None, last_offset: Argument = None
) -> Argument:
    if not isinstance(size, tuple):
        return KEEP
    offsets = {"first_offset": first_offset, "last_offset": last_offset}
    offsets = {name: offset for name, offset in offsets.items() if offset is not None}
    if values is True and offsets and len(size) == 2:
        return b.add("window", *size, first_offset, last_offset)
    if (padding := _padding_in(b, values)) is not None:
        values = b.emit("subscript", padding, (WHOLE, None, None))
    gives = tensor(bool if b.type(values).dtype == "bool" else None, name="mask")
    return b.add("fusedops.attention_mask", values, size, gives=gives, **offsets)


@rule("fusedops.chosen_mask")
def chosen_mask(
    b: Rewriter, built: Argument, given: Argument, position_ids: Argument = None, *, any_dtype: bool = False
) -> Argument:
    """With the nodes that build the mask from the padding, it becomes one call."""
    dtype = b.type(built).dtype
    scores = b.maker(built, "where")
    if scores and number(scores.args[1]) == 0 and scores.args[2] in LOWEST:
        built, dtype = scores.args[0], LOWEST[scores.args[2]]
    made = b.maker(built, "fusedops.attention_mask")
    view = made and b.maker(made.args[0], "subscript")
    padding = view and view.args[1] == (WHOLE, None, None) and b.maker(view.args[0], "fusedops.padding_mask")
    if not (made and padding and padding.args[0] == given and tuple(made.args[1][:2]) == (padding.args[1], 1)):
        return KEEP
    batch, _, queries, keys = made.args[1]
    options = dict(made.kwargs) | {"position_ids": position_ids, "dtype": None if any_dtype else dtype}
    gives = tensor(options["dtype"], (None,) * 4, name="mask")
    return b.add("expand_mask", given, batch, queries, keys, gives=gives, **options) if dtype else KEEP


def _padding_in(b: Rewriter, values: Argument) -> Argument:
    """transformers reads its mask of `[batch, keys]` at all its positions. Returns that mask, or None."""
    made = b.maker(values, "take_at", "index")
    if made is None or len(made.args[1]) != 2:
        return None
    for index, key in zip(made.args[1], [(WHOLE, None, None, None), (None, None, None)], strict=True):
        view = b.maker(index, "subscript")
        counted = view and view.args[1] == key and b.maker(view.args[0], "arange")
        if not (counted and len(counted.args) == 1):
            return None
    return made.args[0]


def _attend(b: Rewriter, query: Argument, key: Argument, value: Argument, **options: Argument) -> Argument:
    depth = (b.type(query).shape or (None,))[-1]
    if isinstance(depth, int) and isinstance(scale := options.get("scale"), float) and math.isclose(scale, depth**-0.5):
        del options["scale"]
    mask = options.pop("mask", None)
    window = b.maker(mask, "window")
    if window and window.args[0] == window.args[1] and window.args[2:] == (None, 0):
        mask, options["is_causal"] = None, True
    given: dict[str, Any] = {"bias": None, "mask": mask, "is_causal": False}  # so that all calls are alike
    given |= {name: value for name, value in options.items() if value is not None}
    heads = [b.emit("permute", x, _HEADS) for x in (query, key, value)]
    return b.emit("permute", b.add("dot_product_attention", *heads, **given), _HEADS)


def _as_options(b: Rewriter, mask: Argument) -> dict[str, Argument]:
    """The arguments for a mask that is boolean, or else is added to the scores."""
    choice = b.maker(mask, "where")
    if choice and b.type(choice.args[0]).dtype == "bool" and (hidden := number(choice.args[2])) and hidden <= _HIDING:
        bias, zeros = choice.args[1], b.maker(choice.args[1], "filled")
        if b.is_tensor(bias) or number(bias) == 0:
            is_zero = number(bias) == 0 or (zeros is not None and zeros.args[1] == 0)
            value = None if hidden == -math.inf else hidden
            return {"bias": None if is_zero else bias, "mask": choice.args[0], "mask_value": value}
    return {"bias" if b.type(mask).is_float else "mask": mask}


def _have_heads(b: Rewriter, *arrays: Argument) -> bool:
    """The rotary tables of a block that is written alone may leave the rank of its queries and keys unknown."""
    return {b.type(x).rank for x in arrays} - {None} == {4}


@rule("scaled_dot_product_attention")
def scaled_dot_product_attention(
    b: Rewriter, query: Argument, key: Argument, value: Argument, attn_mask: Argument = None, dropout_p: Argument = 0.0,
    is_causal: Argument = False, *, scale: Argument = None, enable_gqa: Argument = False, train: Argument = True,
) -> Argument:  # fmt: skip
    options = _as_options(b, attn_mask) | {"scale": scale, "is_causal": is_causal}
    if isinstance(dropout_p, Rate) and isinstance(train, Training) and _is_our_dropout(b, dropout_p.module):
        options |= {"dropout": Callee(dropout_p.module), "rngs": Callee(("rngs",))}
    elif dropout_p and train is not False:
        return KEEP
    return _attend(b, query, key, value, **options) if _have_heads(b, query, key, value) else KEEP


def _is_our_dropout(b: Rewriter, path: tuple[str, ...]) -> bool:
    layer = b.variable_at(Member(path))
    return type(layer) is Dropout and not layer.broadcast_dims


def spelled_attention(b: Rewriter, node: Node, needs_weights: bool, call: Callable[..., Argument]) -> Argument:
    """The output and the weights. `call` calls a module among the steps."""
    query, key, value, steps, transposes_key, is_grouped, products = arguments(node).values()
    if not needs_weights and all(product == MATMUL for product in products) and _have_heads(b, query, key, value):
        options = _options_for(b, steps)
        if options is not None:
            return _attend(
                b, query, key if transposes_key else b.emit("transpose", key, -2, -1), value, **options
            ), None

    def apply(step: Any, x: Argument, *others: Argument) -> Argument:
        if isinstance(step, Callee):
            return call(step, x, *others)
        name, operands = step[0], [*step[1:], *others]
        if name in ("hide", "keep"):
            return b.emit("where", operands[0], *((operands[1], x) if name == "hide" else (x, operands[1])))
        if name == "drop":
            drawn = b.maker(operands[0], "fusedops.draw_dropout")
            return b.emit("dropout", x, *drawn.args, **drawn.kwargs) if drawn else x
        return b.emit(name, x, *operands)

    if is_grouped:
        groups = b.emit("floordiv", b.emit("size", query, -3), b.emit("size", key, -3))
        key, value = (b.emit("repeat_interleave", x, groups, -3) for x in (key, value))
    weights = apply(products[0], query, b.emit("transpose", key, -2, -1) if transposes_key else key)
    is_narrow = b.type(weights).dtype in ("float16", "bfloat16")
    weights = b.emit("astype", weights, "float32") if is_narrow else weights
    for step in steps:
        weights = apply(step, weights)
    weights = b.emit("astype", weights, value) if is_narrow else weights
    if hasattr(weights, "name"):
        b.types[weights.name] = b.type(weights).replace(name="weights")
    return apply(products[1], weights, value), weights


def _options_for(b: Rewriter, steps: tuple) -> dict[str, Argument] | None:
    """The arguments of `dot_product_attention` that do these steps, if there are any."""
    options: dict[str, Any] = {"scale": 1.0}
    is_normalized = False
    for step in steps:
        name, *operands = ("module", step) if isinstance(step, Callee) else step
        constant = number(plain(b, operands[-1])) if operands else None
        is_masked = "mask" in options or "bias" in options
        if name == "module" and is_normalized and "dropout" not in options and _is_our_dropout(b, step.module):
            options["dropout"] = step
        elif is_normalized:
            return None
        elif name in SOFTMAXES and operands[0] in (-1, 3):
            is_normalized = True
        elif name in ("mul", "div") and constant is not None and 0 < constant < math.inf and not is_masked:
            factor = constant if name == "mul" else 1 / constant
            options |= {key: options[key] * factor for key in ("scale", "soft_cap") if key in options}
        elif name == "tanh" and "soft_cap" not in options and not is_masked:
            options["soft_cap"] = 1.0
        elif name == "add" and len(operands) == 1 and "mask" not in options and b.type(operands[0]).kind != "number":
            options["bias"] = b.emit("add", options["bias"], operands[0]) if "bias" in options else operands[0]
        elif name in ("hide", "keep") and "mask" not in options and constant is not None:
            mask = b.emit("astype", operands[0], "bool")
            options["mask"] = mask if name == "keep" else b.emit("bitwise_not", mask)
            options["mask_value"] = None if constant == -math.inf else float(constant)
        else:
            return None
    return options if is_normalized else None


def _keeps_classes(b: Rewriter, rows: Argument, classes: int) -> bool:
    """Whether these rows, which may be a reshape of the logits, have the same last axis."""
    made = b.maker(rows, "reshape")
    if made and isinstance(made.args[1], tuple) and (size := b.maker(made.args[1][-1], "size")):
        return size.args == (made.args[0], -1) or b.type(made.args[1][-1]).size == classes
    return (b.type(rows).shape or ())[-1] == classes


@rule("cross_entropy_loss")
def cross_entropy(
    b: Rewriter, x: Argument, target: Argument, weight: Argument = None, reduction: Argument = 1,
    ignore_index: Argument = -100, label_smoothing: Argument = 0.0,
) -> Argument:  # fmt: skip
    """Joins it to the linear layer that makes its logits."""
    options = {
        "ignore_index": ignore_index,
        "reduction": _REDUCTIONS.get(reduction),
        "label_smoothing": label_smoothing,
    }
    is_rows = b.type(x).rank == 2 and b.type(target).rank == 1 and b.type(target).is_integer
    if weight is not None or options["reduction"] not in ("mean", "sum") or not is_rows:
        return KEEP
    logits, labels = (made.args[0] if (made := b.maker(each, "reshape")) else each for each in (x, target))
    if (widening := b.maker(logits, "astype")) and widening.args[1] == "float32":
        logits = widening.args[0]
    if (outer := b.maker(logits, "mul")) and (bounded := b.maker(outer.args[0], "tanh")):
        inner = b.maker(bounded.args[0], "div")
        if inner and isinstance(cap := outer.args[1], float) and inner.args[1] == cap > 0:
            logits, options["soft_cap"] = inner.args[0], cap

    # What follows the layer is moved into it: a buffer that is added, as in BART, or a factor, as in Granite.
    last = b.maker(logits, "add", "mul", "div")
    if last and not last.kwargs and isinstance(last.args[1], Member if last.op == "add" else float):
        logits = last.args[0]
    else:
        last = None

    made = b.maker(logits, "call")
    layer: Any = b.variable_at(Member(made.args[0].module)) if made else None
    is_linear = isinstance(layer, nnx.Linear | TiedLinear) and not isinstance(layer, Wrapper)
    if made is None or not is_linear or not _keeps_classes(b, x, layer.out_features):
        return KEEP
    if last and (layer.bias is not None or b.type(last.args[1]).shape not in (None, (1, layer.out_features))):
        return KEEP
    hidden = made.args[1]
    if b.type(hidden).rank not in (None, (b.type(labels).rank or 0) + 1):
        hidden, labels = b.emit("reshape", hidden, Items((-1, layer.in_features))), target
    if layer.bias is not None:
        options["bias"] = Member((*made.args[0].module, "bias"))
    elif last and last.op == "add":
        options["bias"] = b.emit("select", last.args[1], 0, 0)
    elif last:
        hidden = b.emit(last.op, hidden, last.args[1])
    options["transposed"] = isinstance(layer, TiedLinear)
    kernel: Argument = Member((*made.args[0].module, "weight" if options["transposed"] else "kernel"))
    if layer.dtype is not None:
        hidden, kernel = (b.emit("astype", each, tensor(layer.dtype).dtype) for each in (hidden, kernel))
    return b.add("linear_cross_entropy", hidden, kernel, labels, gives=Type("tensor", "float32", ()), **options)
