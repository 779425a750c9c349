"""Finds a value of a mask or of the token types that is as good as leaving that input out, whatever the tokens are."""

import enum
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from converters.frontends.transformers.running import Inputs, are_equal, setting_of, try_to_run

FILL_VALUES = {"attention_mask": 1, "decoder_attention_mask": 1, "pixel_mask": 1, "token_type_ids": 0}
"""What leaving out each of these usually means."""

_SPECIAL_TOKENS = ("bos", "cls", "sep", "mask", "eos")


class StandIn(enum.Enum):
    FILLED = "its usual value everywhere"
    UNPADDED = "1 for each token but the padding token"


def stand_in_for(module: Any, name: str, inputs: Inputs) -> StandIn | None:
    """For the input `name`, which is among the `inputs`. None if no value gives what the model gives without it."""
    example = inputs[name]
    if not isinstance(example, torch.Tensor):
        return None
    others = {other: x for other, x in inputs.items() if other != name}
    telling = list(_telling_inputs(module, name, others))
    calls = _with_outputs(module, telling) or _with_outputs(module, [others])

    def holds(stand_in: StandIn, inputs: Inputs, outputs: Any) -> bool:
        if stand_in is StandIn.UNPADDED:
            value = (inputs[ids_for(name)] != pad_token(module)).to(example.dtype)
        else:
            value = torch.full_like(example, FILL_VALUES[name])
        with_value = try_to_run(module, inputs | {name: value})
        return with_value is not None and are_equal(outputs, with_value)

    for stand_in in _candidates(module, name, inputs):
        if calls and all(holds(stand_in, *call) for call in calls):
            return stand_in
    return None


def ids_for(name: str) -> str:
    """The tokens that this input belongs to."""
    return "decoder_input_ids" if name.startswith("decoder") else "input_ids"


def pad_token(module: Any) -> int | None:
    return _token(module, "pad")


def ordinary_token(module: Any) -> int:
    """One to which the config gives no meaning."""
    special = [token for name, token in module.config.to_dict().items() if "token" in name]
    special += [_token(module, kind) for kind in ("pad", *_SPECIAL_TOKENS)]
    return next(token for token in itertools.count() if token not in special)


def _token(module: Any, kind: str) -> int | None:
    token = setting_of(module, f"{kind}_token_id")
    return token if isinstance(token, int) and 0 <= token < (setting_of(module, "vocab_size") or token + 1) else None


def _candidates(module: Any, name: str, inputs: Inputs) -> list[StandIn]:
    may_hide_padding = name.endswith("attention_mask") and ids_for(name) in inputs and pad_token(module) is not None
    return list(StandIn) if may_hide_padding else [StandIn.FILLED]


def _with_outputs(module: Any, calls: list[Inputs]) -> list[tuple[Inputs, Any]]:
    """Without those that the model refuses."""
    results = ((inputs, try_to_run(module, inputs)) for inputs in calls)
    return [(inputs, outputs) for inputs, outputs in results if outputs is not None]


def _telling_inputs(module: Any, name: str, inputs: Inputs) -> Iterator[Inputs]:
    """The example, with the things in it from which a model may derive the input `name` for itself."""
    # What a model derives from packed positions is for `positions.py` to find.
    inputs = {other: x for other, x in inputs.items() if other != "position_ids"}
    ids = inputs.get(ids_for(name))
    if not isinstance(ids, torch.Tensor):
        return
    if (pad := pad_token(module)) is not None:  # before the tokens and between them
        padded = ids.clone()
        padded[..., : max(ids.shape[-1] - 1, 1) : 2] = pad
        yield inputs | {ids_for(name): padded}
    special = [token for kind in _SPECIAL_TOKENS if (token := _token(module, kind)) is not None]
    with_special = ids.clone()
    for place, token in enumerate(special[: ids.shape[-1] - 1], start=1):
        with_special[..., place] = token
    yield inputs | {ids_for(name): with_special}
