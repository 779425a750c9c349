"""Finds how a model numbers its tokens, what it makes of other positions, and how many it has."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from converters.frontends.transformers.patches import hiding_masks_from_builders, noting_packing
from converters.frontends.transformers.running import Inputs, are_equal, parameters_of, try_to_run
from converters.frontends.transformers.stand_ins import pad_token
from converters.graph import handing_down
from converters.graph.builder import Builder
from converters.graph.nodes import Argument, Callee
from converters.graph.optional import Default, given_or_default
from converters.ops.given_masks import PADDING

_TOKENS = ("input_ids", "decoder_input_ids")
_SHORT = 3


Numbering = Callable[[Any, Any, Any], Any]
"""Gives the positions for ids and their mask. Its first argument has ATen's operators, as a `Builder` does."""


def _in_order(ops: Any, ids: Any, mask: Any) -> Any:
    return ops.arange(ops.size(ids, 1))


def _by_mask(ops: Any, ids: Any, mask: Any) -> Any:
    return ops.sub(ops.mul(ops.cumsum(mask, 1), mask), 1)


def _after(padding: int) -> Numbering:
    """The padding token has its own number as its position, and the others count on from there."""

    def numbering(ops: Any, ids: Any, mask: Any) -> Any:
        is_token = ops.ne(ids, padding)
        return ops.add(ops.mul(ops.cumsum(is_token, 1), is_token), padding)

    return numbering


def positions_by(numbering: Numbering, inputs: Inputs) -> torch.Tensor:
    ids = inputs["input_ids"]
    positions = numbering(torch.ops.aten, ids, inputs.get("attention_mask", torch.ones_like(ids)))
    return positions.to(ids).expand_as(ids).clone()


def numbering_of(module: Any, inputs: Inputs) -> Numbering | None:
    """The one that the model follows when a call has no `position_ids`. None if it is another, or if it takes none."""
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if "position_ids" not in parameters_of(module) or not isinstance(ids, torch.Tensor) or ids.ndim != 2:
        return None
    if any(getattr(x, "shape", None) != ids.shape for name, x in inputs.items() if name == "position_ids"):
        return None
    # Padding on the left tells the numberings apart.
    padded = {name: x for name, x in inputs.items() if name != "position_ids"}
    is_padding = torch.arange(ids.shape[1], device=ids.device) < ids.shape[1] // 3
    numberings: list[Numbering] = [_in_order]
    if (padding := pad_token(module)) is not None:
        padded["input_ids"] = ids.masked_fill(is_padding, padding)
        numberings.append(_after(padding))
    if getattr(mask, "shape", None) == ids.shape:
        padded["attention_mask"] = torch.ones_like(mask).masked_fill(is_padding, 0)
        padded["attention_mask"][-1, -1] = 0  # padding on the right attends to the text, so its own position shows
        numberings.append(_by_mask)
    if (expected := try_to_run(module, padded)) is None:
        return None
    for numbering in numberings:
        outputs = try_to_run(module, padded | {"position_ids": positions_by(numbering, padded)})
        if outputs is not None and are_equal(expected, outputs):
            return numbering
    return None


def make_positions_optional(method: Callee, numbering: Numbering) -> None:
    def fill(b: Builder, inputs: handing_down.Inputs) -> Argument:
        needed = ("input_ids", "attention_mask") if numbering is _by_mask else ("input_ids",)
        if not inputs.keys() >= set(needed):
            return None
        block, ids = Builder(), inputs["input_ids"]
        mask = None
        if numbering is _by_mask:
            mask = block.emit(PADDING, inputs["attention_mask"], block.size(ids, 0), block.size(ids, 1))
        own = block.graph([inputs[name].name for name in needed], numbering(block, ids, mask))
        positions = given_or_default(b, inputs["position_ids"].name, [Default(own)], {})
        fits = b.eq(b.size(positions, -1), b.size(ids, 1))
        b.check_guard(fits, "position_ids.shape[1] == input_ids.shape[1]", "Pass one position for each token.")
        return b.expand_as(positions, ids)  # one row may serve the whole batch

    handing_down.make_optional(method, "position_ids", fill, like="input_ids")


def packs_documents(module: Any, inputs: Inputs) -> bool | None:
    """Whether, in a call without a mask, tokens attend only to the document that their positions put them in.

    None if the positions then change the attention in some other way.
    """
    if not isinstance(positions := inputs.get("position_ids"), torch.Tensor):
        return False
    pairs = torch.arange(positions.shape[-1], device=positions.device) % 2
    packed = inputs | {"position_ids": pairs.expand_as(positions).to(positions.dtype)}
    with noting_packing(module) as outcomes:
        outputs = try_to_run(module, {name: x for name, x in packed.items() if name != "attention_mask"})
    if None in outcomes or len(outcomes) > 1:
        return None
    packs = True in outcomes
    if outputs is None or not isinstance(mask := inputs.get("attention_mask"), torch.Tensor):
        return packs
    with hiding_masks_from_builders(module) if packs else contextlib.nullcontext():
        with_ones = try_to_run(module, packed | {"attention_mask": torch.ones_like(mask)})
    return packs if are_equal(outputs, with_ones) else None


class _Lookups(TorchFunctionMode):
    """Notes the rows and the largest index of each look-up in a table."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[int, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        match getattr(func, "__name__", ""), args:
            case "embedding", [index, table, *_]:
                self._note(len(table), index)
            case "gather" | "index_select", [table, int(axis), index]:
                self._note(table.shape[axis], index)
            case "__getitem__", [table, torch.Tensor() as index] | [table, (torch.Tensor() as index, *_)]:
                self._note(len(table), index)
        return func(*args, **kwargs or {})

    def _note(self, rows: int, index: torch.Tensor) -> None:
        if index.numel() and index.dtype != torch.bool:
            self.seen.append((rows, int(index.max())))


def length_limits(module: Any, inputs: Inputs) -> dict[str, int]:
    """The most tokens for each of the `inputs` that has a limit. They must not include masks or labels.

    JAX would read past the end of a table of positions without an error.
    """
    limits = {name: _limit(module, inputs, name) for name in _TOKENS if isinstance(inputs.get(name), torch.Tensor)}
    return {name: limit for name, limit in limits.items() if limit is not None}


def _limit(module: Any, inputs: Inputs, name: str) -> int | None:
    # Padding may take up no position, and of two tokens one is not the padding.
    token = 1 if getattr(module.config, "pad_token_id", None) == 0 else 0

    def of_length(length: int) -> Inputs:
        return inputs | {name: inputs[name].new_full((*inputs[name].shape[:-1], length), token)}

    with _Lookups() as short:
        runs = try_to_run(module, of_length(_SHORT)) is not None
    with _Lookups() as longer:
        try_to_run(module, of_length(_SHORT + 1))

    # In a table of positions, one more token reads one row further.
    pairs = zip(short.seen, longer.seen, strict=False)
    limits = {_SHORT + rows - 1 - index for (rows, index), later in pairs if later == (rows, index + 1)}
    for limit in sorted(limits) if runs else ():
        if try_to_run(module, of_length(limit + 1)) is None:  # a table of distances is clamped instead
            return limit
    return None
