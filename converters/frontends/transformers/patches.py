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
from typing import Any
from unittest import mock

import torch
import transformers
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode
from transformers import masking_utils, modeling_rope_utils

from converters.common.errors import ConversionError
from converters.frontends.torch.live import operators
from converters.frontends.torch.live.exporting import cause_of, left_as_it_was

_SIZES_OF_A_MASK = {
    "config", "inputs_embeds", "input_embeds", "encoder_hidden_states", "cache_position", "allow_is_causal_skip",
}  # fmt: skip
"""The arguments of a mask builder that hide nothing."""

_PLAIN_BUILDERS = (
    "create_causal_mask", "create_sliding_window_causal_mask", "create_bidirectional_mask",
    "create_bidirectional_sliding_window_mask",
)  # fmt: skip
"""Their masks depend only on the padding, and on the distance between a query and a key."""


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


@contextlib.contextmanager
def with_any_mask(module: Any, packs: bool) -> Iterator[None]:
    """Has an export put the operators of `ops/given_masks.py` around the code that builds a mask.

    transformers has no hook there, so this wraps its mask builders in each file of the model that imports them.
    `packs` is as `packs_documents` finds it.
    """
    with _wrapping_mask_builders(module, functools.partial(_from_any_mask, packs=packs)), _WithoutIdleViews():
        yield


@contextlib.contextmanager
def noting_packing(module: Any) -> Iterator[set[bool | None]]:
    """For each mask that is built from positions alone, notes whether it is what `chosen_mask` makes of them.

    False stands for a mask that ignores them, and None for any other.
    """
    outcomes: set[bool | None] = set()

    def note(build: Callable[..., Any], given: dict[str, Any]) -> Any:
        mask, positions = build(**given), given.get("position_ids")
        if given.get("attention_mask") is not None or positions is None:
            return mask
        if not _is_plain(build, given):
            outcomes.add(None)
            return mask
        # Without any padding, a builder may return None.
        padding = torch.ones(_embeddings(given).shape[:2], dtype=torch.bool, device=positions.device)
        padding[:, -1] = False
        unpacked = build(**given | {"attention_mask": padding, "position_ids": None})
        if mask is None:
            outcomes.add(False)
            return mask
        choices = {False: unpacked, True: operators.chosen_mask(unpacked, None, positions)}
        fitting = [packs for packs, choice in choices.items() if torch.equal(mask[..., :-1], choice[..., :-1])]
        if len(fitting) < 2:  # both fit a window that is too narrow to reach another document
            outcomes.add(next(iter(fitting), None))
        return mask

    with _wrapping_mask_builders(module, note):
        yield outcomes


def hiding_masks_from_builders(module: Any) -> contextlib.AbstractContextManager:
    """Only the model's other code sees the mask that a call passes."""
    return _wrapping_mask_builders(module, lambda build, given: build(**given | {"attention_mask": None}))


@contextlib.contextmanager
def _wrapping_mask_builders(module: Any, wrapper: Callable[[Any, dict[str, Any]], Any]) -> Iterator[None]:
    """`wrapper` gets the builder, and its arguments by name."""

    def wrapped(build: Callable[..., Any]) -> Callable[..., Any]:
        names = inspect.signature(build).parameters
        return lambda *args, **kwargs: wrapper(build, dict(zip(names, args, strict=False)) | kwargs)

    files = {sys.modules.get(cls.__module__) for kind in set(map(type, module.modules())) for cls in kind.__mro__}
    with contextlib.ExitStack() as patches:
        for file in filter(None, files):
            for name, value in list(vars(file).items()):
                if _builds_masks(value):
                    patches.enter_context(mock.patch.object(file, name, functools.wraps(value)(wrapped(value))))
        yield


def _builds_masks(value: Any) -> bool:
    is_from_masking = inspect.isfunction(value) and value.__module__ == masking_utils.__name__
    return is_from_masking and "attention_mask" in inspect.signature(value).parameters


def _is_plain(build: Callable[..., Any], given: dict[str, Any]) -> bool:
    passed = {name for name, value in given.items() if value is not None}
    return build.__name__ in _PLAIN_BUILDERS and passed <= {*_SIZES_OF_A_MASK, "attention_mask", "position_ids"}


def _embeddings(given: dict[str, Any]) -> torch.Tensor:
    """Those of the keys. Earlier versions have the last name."""
    names = ("encoder_hidden_states", "inputs_embeds", "input_embeds")
    return next(given[name] for name in names if given.get(name) is not None)


def _from_any_mask(build: Callable[..., Any], given: dict[str, Any], packs: bool) -> Any:
    mask, positions = given.get("attention_mask"), given.get("position_ids") if packs else None
    if not _is_plain(build, given):
        return build(**given)
    if mask is None and positions is None:
        # Where every token sees every other, transformers passes its blocks no mask, except in an export.
        is_idle = build.__name__ == "create_bidirectional_mask" and given["config"]._attn_implementation == "sdpa"
        return None if is_idle else build(**given)
    keys = _embeddings(given)
    if not isinstance(keys, FakeTensor) or (mask is not None and _example_shape(mask) != _example_shape(keys)[:2]):
        return build(**given)
    padding = operators.padding_mask(mask, keys, *keys.shape[:2])
    built = build(**given | {"attention_mask": padding})
    return built if built is None else operators.chosen_mask(built, mask, positions)


def _example_size(size: Any) -> Any:
    """To compare the size itself would make the exporter insist on the outcome."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _example_shape(x: Any) -> tuple:
    return tuple(map(_example_size, getattr(x, "shape", ())))


class _WithoutIdleViews(TorchFunctionMode):
    """Some models flatten their ids and their mask to the two axes that they have. A view would hide which they are."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        match args if func is torch.Tensor.view else None:
            case [torch.Tensor(ndim=2) as x, torch.SymInt() as batch, int(rest)] if rest == -1:
                rows, columns = _example_shape(x)
                if not x.is_floating_point() and rows == _example_size(batch) != columns:
                    return x
            case [torch.Tensor(ndim=2) as x, int(rest), torch.SymInt() as length] if rest == -1:
                if not x.is_floating_point() and statically_known_true(x.shape[1] == length):
                    return x
        return func(*args, **kwargs or {})


def _changing_kinds(rotary: Any) -> dict[str | None, str]:
    """For each kind of layer for which this module's rotary frequencies depend on the length, its `rope_type`."""
    kinds = getattr(rotary, "rope_type", None)
    if not hasattr(type(rotary).forward, "__wrapped__"):
        return {}
    by_layer = kinds if isinstance(kinds, dict) else {None: kinds}
    return {layer_type: kind for layer_type, kind in by_layer.items() if kind in ("longrope", "dynamic")}


def frequency_switches(module: Any) -> list[tuple[int, str]]:
    """For each rotary embedding that changes with the length, the longest text that keeps it, and its `rope_type`."""
    kinds = ((rotary, *kind) for rotary in module.modules() for kind in _changing_kinds(rotary).items())
    return [(_short_length(rotary, layer_type), kind) for rotary, layer_type, kind in kinds]


def _short_length(rotary: Any, layer_type: str | None) -> int:
    if _changing_kinds(rotary)[layer_type] == "dynamic":
        return rotary.original_max_seq_len
    settings = rotary.config.rope_parameters
    return settings.get(layer_type, settings)["original_max_position_embeddings"]


@contextlib.contextmanager
def with_stateless_rope(module: Any) -> Iterator[None]:
    """LongRoPE and dynamic scaling pick frequencies by the largest position, and store them. Here they only pick them.

    A model that writes to a buffer could not run in the loop of `generate`, or be closed over by `jit`.
    """
    with contextlib.ExitStack() as patches:
        for path, rotary in module.named_modules():
            if not _changing_kinds(rotary):
                continue
            try:
                forward = _stateless_forward(rotary)
            except Exception as error:
                raise ConversionError(
                    f"fusedops cannot follow how transformers {transformers.__version__} switches the rotary "
                    f"frequencies of `{path}`: {cause_of(error)}. Install an earlier transformers."
                ) from error
            patches.enter_context(mock.patch.object(rotary, "forward", types.MethodType(forward, rotary)))
        yield


def _stateless_forward(rotary: Any) -> Callable[..., Any]:
    own_forward = type(rotary).forward
    x, kinds = next(rotary.buffers()).new_zeros(1, 1, 1), _changing_kinds(rotary)
    seen: dict[str | None, list[torch.Tensor]] = {}
    """The source's frequencies for a short text, for one that is just too long for those, and for a longer one."""

    def buffer_of(layer_type: str | None) -> str:
        return "inv_freq" if layer_type is None else f"{layer_type}_inv_freq"

    @functools.wraps(own_forward)
    def forward(self: Any, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None) -> Any:
        options = {} if layer_type is None else {"layer_type": layer_type}
        if layer_type not in kinds:
            return own_forward(self, x, position_ids, **options)
        (short, long, _), last = seen[layer_type], position_ids.max()
        if kinds[layer_type] == "dynamic":
            long, _ = modeling_rope_utils.ROPE_INIT_FUNCTIONS["dynamic"](self.config, x.device, last + 1, **options)
        chosen = torch.where(last < _short_length(rotary, layer_type), short, long)
        with mock.patch.dict(self._buffers, {buffer_of(layer_type): chosen}):
            return inspect.unwrap(own_forward)(self, x, position_ids, **options)

    for layer_type in kinds:
        options = {} if layer_type is None else {"layer_type": layer_type}
        switch = _short_length(rotary, layer_type)
        # The first call also makes a source forget the longer texts that it has seen.
        positions = [torch.tensor([[last]], device=x.device) for last in (max(switch - 2, 0), switch, 3 * switch)]
        seen[layer_type], expected = [], []
        with left_as_it_was(rotary):
            for position in positions:
                expected.append(rotary(x, position, **options))
                seen[layer_type].append(getattr(rotary, buffer_of(layer_type)).clone())
            rotary(x, positions[0], **options)  # it may have written to its buffer in place
        torch.testing.assert_close([forward(rotary, x, position, layer_type) for position in positions], expected)
    return forward
