"""Reads transformers' generation config: what `generate` honours, and what it refuses."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from converters.common.errors import InputError, printable


class Settings(NamedTuple):
    """Under transformers' names, and with their meanings. Each set of tokens is a tuple, so that `jit` can hash it."""

    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    decoder_start_token_id: int | None = None
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    forced_bos_token_id: tuple[int, ...] = ()
    forced_eos_token_id: tuple[int, ...] = ()
    min_length: int = 0
    min_new_tokens: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0


_UNSUPPORTED = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "dola_layers": None,
    "stop_strings": None,
    "watermarking_config": None,
    "token_healing": False,
    "constraints": None,
    "max_time": None,
    "return_timestamps": False,
    "no_speech_threshold": None,
}
"""The other settings that change transformers' greedy tokens, each with the value at which it does nothing."""

_UNSUPPORTED_IN_SAMPLING = {"min_p": 0, "typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}

SETTING_NAMES = frozenset({*Settings._fields, *_UNSUPPORTED, *_UNSUPPORTED_IN_SAMPLING})


def read_settings(config: Mapping[str, Any], overrides: Mapping[str, Any], samples: bool = False) -> Settings:
    """`overrides` are the caller's. As in transformers, None turns a setting of the config off."""
    merged = {name: value for name, value in {**config, **overrides}.items() if value is not None}
    unsupported = _UNSUPPORTED | _UNSUPPORTED_IN_SAMPLING if samples else _UNSUPPORTED
    asked = [name for name, neutral in unsupported.items() if merged.get(name, neutral) != neutral]
    if by_caller := [name for name in asked if name in overrides]:
        raise InputError(f"`generate` does not support `{by_caller[0]}={merged[by_caller[0]]!r}`.")
    if asked:
        values = ", ".join(f"{name}={merged[name]!r}" for name in asked)
        neutral_values = ", ".join(f"{name}={unsupported[name]}" for name in asked)
        raise InputError(
            printable(f"The model's generation config has `{values}`, which `generate` does not support. ")
            + f"Pass `{neutral_values}` to generate without that."
        )
    settings = Settings(**{name: _parsed(name, merged[name]) for name in Settings._fields if name in merged})
    if settings.pad_token_id is None and settings.eos_token_id:
        return settings._replace(pad_token_id=settings.eos_token_id[0])
    return settings


def _parsed(name: str, value: Any) -> Any:
    if name == "repetition_penalty":
        if not value > 0:
            raise InputError(f"`repetition_penalty` must be positive, but is {value}.")
        return float(value)
    if name == "bad_words_ids":
        return tuple(_integers(name, word) for word in value)
    integers = _integers(name, value)
    if Settings._field_defaults[name] == ():
        return integers
    if len(integers) != 1:
        raise InputError(f"`{name}` must be one integer, but is {value!r}.")
    return integers[0]


def _integers(name: str, value: Any) -> tuple[int, ...]:
    array = np.ravel(value)
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"`{name}` takes integers, but is {value!r}.")
    return tuple(array.tolist())
