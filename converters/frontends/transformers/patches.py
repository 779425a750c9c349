"""All that a capture changes in transformers, or in a model of it. Each change lasts for one `with` block.

A later transformers may no longer reach a patch. So whatever a patch computes is first compared with the model's own
result, here or by its caller, and a patch that fails that test is never captured.
"""

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from transformers import masking_utils

from converters.common.errors import ConversionError
from converters.frontends.torch.live.exporting import cause_of, left_as_it_was

_SIZES_OF_A_MASK = {"config", "inputs_embeds", "input_embeds", "encoder_hidden_states"}
"""The arguments of a mask builder that hide nothing."""

OMITTED = -1
"""A mask that is filled with this stands for no mask. To transformers it is as true as 1."""


@contextlib.contextmanager
def without_cache(module: Any) -> Iterator[None]:
    """A cache is no tensor, so it cannot be returned. This also undoes what a call writes to the configs."""
    configs = [module.config, *(vars(inner).get("config") for inner in module.modules())]
    unique = {id(config): config for config in configs if isinstance(config, transformers.PreTrainedConfig)}
    with contextlib.ExitStack() as patches:
        for config in unique.values():
            patches.enter_context(mock.patch.dict(vars(config)))
            if getattr(config, "use_cache", False):
                config.use_cache = False
        yield


def with_shared_keys() -> contextlib.AbstractContextManager:
    """Keeps heads that share their keys from getting a copy of the cache each. This switch changes only the speed."""
    return mock.patch.dict(os.environ, TRANSFORMERS_SDPA_FORCE_GQA="1")


def reading_omitted_masks(module: Any) -> contextlib.AbstractContextManager:
    """Makes the model treat a mask of `OMITTED` as no mask, so that one capture serves calls with and without one.

    Only without a mask does transformers look in the positions for documents that are packed into one row. It has no
    hook there, so this wraps its mask builders in each file of the model that imports them.
    """
    return _wrapping_mask_builders(module, _with_and_without_mask)


def without_idle_masks(module: Any) -> contextlib.AbstractContextManager:
    """Where every token sees every other, transformers passes its blocks no mask, except in an export."""
    return _wrapping_mask_builders(module, _none_if_idle)


@contextlib.contextmanager
def _wrapping_mask_builders(module: Any, wrap: Callable[[Any], Any]) -> Iterator[None]:
    files = {sys.modules.get(cls.__module__) for kind in set(map(type, module.modules())) for cls in kind.__mro__}
    with contextlib.ExitStack() as patches:
        for file in filter(None, files):
            for name, value in list(vars(file).items()):
                if _builds_masks(value):
                    patches.enter_context(mock.patch.object(file, name, functools.wraps(value)(wrap(value))))
        yield


def _builds_masks(value: Any) -> bool:
    is_from_masking = inspect.isfunction(value) and value.__module__ == masking_utils.__name__
    return is_from_masking and "attention_mask" in inspect.signature(value).parameters


def _none_if_idle(build: Callable[..., Any]) -> Callable[..., Any]:
    def build_if_needed(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(inspect.signature(build).parameters, args, strict=False)) | kwargs
        passed = {name for name, value in given.items() if value is not None}
        is_plain = build.__name__ == "create_bidirectional_mask" and passed <= _SIZES_OF_A_MASK
        return None if is_plain and given["config"]._attn_implementation == "sdpa" else build(*args, **kwargs)

    return build_if_needed


def _with_and_without_mask(build: Callable[..., Any]) -> Callable[..., Any]:
    def build_either(*args: Any, **kwargs: Any) -> Any:
        kwargs = dict(zip(inspect.signature(build).parameters, args, strict=False)) | kwargs
        mask = kwargs.get("attention_mask")
        if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
            return build(**kwargs)
        is_omitted = (mask < 0).all()
        with_mask = build(**kwargs | {"attention_mask": torch.where(is_omitted, torch.ones_like(mask), mask)})
        if kwargs.get("position_ids") is None:
            return with_mask
        return _choose(is_omitted, build(**kwargs | {"attention_mask": None}), with_mask)

    return build_either


def _choose(is_omitted: torch.Tensor, without_mask: Any, with_mask: Any) -> Any:
    """A builder returns None where there is nothing to hide."""
    if isinstance(without_mask, dict):  # a mask for each kind of layer
        return {kind: _choose(is_omitted, without_mask[kind], with_mask[kind]) for kind in without_mask}
    if without_mask is None:
        return with_mask
    if with_mask is None:  # never in an export, which cannot look at the mask's values
        return without_mask if is_omitted else None
    return torch.where(is_omitted, without_mask, with_mask)


class _Frequencies(NamedTuple):
    """The two sets of a LongRoPE embedding."""

    buffer: str
    short_length: int
    short: torch.Tensor
    long: torch.Tensor


def short_lengths(rotary: Any) -> dict[str | None, int]:
    """For each kind of layer for which this module is a LongRoPE, the longest text that gets the short frequencies."""
    kinds = getattr(rotary, "rope_type", None)
    lengths = {}
    for layer_type, kind in (kinds if isinstance(kinds, dict) else {None: kinds}).items():
        if kind == "longrope" and hasattr(type(rotary).forward, "__wrapped__"):
            settings = rotary.config.rope_parameters
            lengths[layer_type] = settings.get(layer_type, settings)["original_max_position_embeddings"]
    return lengths


@contextlib.contextmanager
def with_stateless_longrope(module: Any) -> Iterator[None]:
    """LongRoPE picks its frequencies by the largest position, and stores them in a buffer. Here it only picks them.

    A model that writes to a buffer could not run in the loop of `generate`, or be closed over by `jit`.
    """
    with contextlib.ExitStack() as patches:
        for path, rotary in module.named_modules():
            if not short_lengths(rotary):
                continue
            try:
                forward = _stateless_forward(rotary)
            except Exception as error:
                raise ConversionError(
                    f"fusedops cannot follow how transformers {transformers.__version__} switches the LongRoPE "
                    f"frequencies of `{path}`: {cause_of(error)}. Install an earlier transformers."
                ) from error
            patches.enter_context(mock.patch.object(rotary, "forward", types.MethodType(forward, rotary)))
        yield


def _stateless_forward(rotary: Any) -> Callable[..., Any]:
    own_forward = type(rotary).forward
    x = next(rotary.buffers()).new_zeros(1, 1, 1)
    frequencies: dict[str | None, _Frequencies] = {}

    @functools.wraps(own_forward)
    def forward(self: Any, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None) -> Any:
        options = {} if layer_type is None else {"layer_type": layer_type}
        if layer_type not in frequencies:
            return own_forward(self, x, position_ids, **options)
        buffer, short_length, short, long = frequencies[layer_type]
        chosen = torch.where(position_ids.max() < short_length, short, long)
        with mock.patch.dict(self._buffers, {buffer: chosen}):
            return inspect.unwrap(own_forward)(self, x, position_ids, **options)

    for layer_type, short_length in short_lengths(rotary).items():
        options = {} if layer_type is None else {"layer_type": layer_type}
        buffer = "inv_freq" if layer_type is None else f"{layer_type}_inv_freq"
        # The source shows each set, and its result, on either side of the switch. The short one stays in its buffer.
        positions = [torch.tensor([[last]], device=x.device) for last in (short_length, short_length - 1)]
        sets, expected = [], []
        for position in positions:
            with left_as_it_was(rotary):
                expected.append(rotary(x, position, **options))
                sets.append(getattr(rotary, buffer).clone())
        frequencies[layer_type] = _Frequencies(buffer, short_length, short=sets[1], long=sets[0])
        torch.testing.assert_close([forward(rotary, x, position, layer_type) for position in positions], expected)
    return forward
