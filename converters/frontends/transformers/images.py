"""Frees the batch and the text of a vision-language model, where its code goes through them in Python."""

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from converters.frontends.torch.live import operators
from converters.frontends.transformers.running import Inputs, try_to_run

_TYPES = "mm_token_type_ids"
"""This input has 0 for text, and another number for the tokens of each other kind of data."""

_TEXT_INPUTS = ("input_ids", _TYPES, "attention_mask")


@contextlib.contextmanager
def with_any_number_of_images(module: Any) -> Iterator[None]:
    """A model may make a `list` of its images' features only to join them again, and that fixes their number.

    Meanwhile such a tensor stands for the list itself: it has the same length and items, and `torch.cat` takes it.
    """
    methods = {
        type(inner).get_image_features for inner in module.modules() if hasattr(type(inner), "get_image_features")
    }
    files = {sys.modules[f.__module__] for f in methods if "list" in inspect.unwrap(f).__code__.co_names}
    if not files:
        yield
        return
    cat, listed = torch.cat, list[torch.Tensor]()

    def is_listed(value: Any) -> bool:
        return any(value is other for other in listed)

    class KeepingTensors(type):
        def __call__(cls, items: Any = ()) -> Any:
            if not isinstance(items, torch.Tensor) or items.ndim < 2:
                return list(items)
            listed.append(items)
            return items

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, list) or is_listed(value)

    def cat_of_any(tensors: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if is_listed(tensors) and (*args, *kwargs.values()) in ((), (0,)):
            return tensors.flatten(0, 1)
        return cat(list(tensors) if is_listed(tensors) else tensors, *args, **kwargs)

    def with_lists(_module: Any, _args: tuple, outputs: Any) -> Any:
        outputs = pytree.tree_map(lambda y: operators.as_list(y) if is_listed(y) else y, outputs)
        listed.clear()
        return outputs

    with contextlib.ExitStack() as patches:
        for file in files:
            patches.enter_context(mock.patch.object(file, "list", KeepingTensors("list", (list,), {}), create=True))
        patches.enter_context(mock.patch.object(torch, "cat", cat_of_any))
        patches.enter_context(module.register_forward_hook(with_lists))
        yield


class _Tokens(NamedTuple):
    """Those of all images together, or of all videos."""

    offsets: list[list[int]]
    """On each axis, how far each token's position lies beyond the place where its image starts."""
    steps: list[int]
    """How far the count of positions moves on after each token. It does so only at the end of an image."""


@contextlib.contextmanager
def with_positions_for_any_text(module: Any, inputs: Inputs) -> Iterator[None]:
    """`get_rope_index` walks through the tokens in Python. This finds an equal function of tensors for it.

    That holds for the example's images, with any text around them, in any rows.
    """
    owners = [inner for inner in module.modules() if hasattr(type(inner), "get_rope_index") and _TYPES in inputs]
    with contextlib.ExitStack() as patches:
        for owner in owners:
            with mock.patch.object(owner, "get_rope_index", wraps=owner.get_rope_index) as spy:
                try_to_run(module, inputs)
            with contextlib.suppress(Exception):  # then the export will say what it cannot follow
                replacement = _learn(owner.get_rope_index, *spy.call_args)
                patches.enter_context(mock.patch.object(owner, "get_rope_index", replacement))
        yield


def _learn(original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Callable[..., Any]:
    """From a call that the model has made."""

    def by_name(*args: Any, **kwargs: Any) -> Inputs:
        return dict(zip(inspect.signature(original).parameters, args, strict=False)) | kwargs

    def grids_of(given: Inputs) -> Any:
        others = {name: value for name, value in given.items() if name not in _TEXT_INPUTS}
        return pytree.tree_map_only(torch.Tensor, lambda x: x.tolist(), others)

    example = by_name(*args, **kwargs)
    grids = grids_of(example)

    def call_with(types: list[int], mask: list[int] | None = None) -> Inputs:
        row = example[_TYPES].new_tensor([types])
        return example | {"input_ids": row, _TYPES: row, "attention_mask": mask and row.new_tensor([mask])}

    # One row with all the images, and a word before and after each, shows what each does to the positions.
    runs = [(kind, len(list(run))) for row in example[_TYPES].tolist() for kind, run in itertools.groupby(row) if kind]
    types = [0, *(each for kind, length in runs for each in [*[kind] * length, 0])]
    positions, start = original(**call_with(types))[0][:, 0].T, 1
    tables = {kind: _Tokens([], []) for kind, _ in runs}
    for kind, length in runs:
        first = positions[start - 1, 0] + 1
        tables[kind].offsets.extend((positions[start : start + length] - first).tolist())
        tables[kind].steps.extend([0] * (length - 1) + [int(positions[start + length, 0] - first)])
        start += length + 1

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        given = by_name(*args, **kwargs)
        if grids_of(given) != grids:
            return original(*args, **kwargs)
        return _positions(tables, given[_TYPES], given.get("attention_mask"))

    longer = [0, 0, 0, *(each for kind in types for each in ([kind] if kind else [0, 0]))]
    for given in (example, call_with([*longer, 0], mask=[0, 0, *[1] * (len(longer) - 2), 0])):
        torch.testing.assert_close(replacement(**given), original(**given), rtol=0, atol=0)
    return replacement


def _positions(tables: dict[int, _Tokens], types: torch.Tensor, mask: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    """As `[axes, batch, tokens]`, and for each row how far its next position lies beyond its length."""
    is_real = torch.ones_like(types, dtype=torch.bool) if mask is None else mask != 0
    steps, offsets = is_real.long(), torch.zeros_like(types, dtype=torch.int64)[..., None]
    for kind, tokens in tables.items():
        is_of_kind = is_real & (types == kind)
        ranks = (is_of_kind.flatten().cumsum(0).view_as(types) - 1).clamp(0, len(tokens.steps) - 1)
        steps = torch.where(is_of_kind, torch.tensor(tokens.steps, device=types.device)[ranks], steps)
        offsets = torch.where(is_of_kind[..., None], torch.tensor(tokens.offsets, device=types.device)[ranks], offsets)
    positions = (((steps.cumsum(1) - steps)[..., None] + offsets) * is_real[..., None]).permute(2, 0, 1)
    return positions, (positions.amax((0, 2)) + 1 - is_real.sum(1))[:, None]
