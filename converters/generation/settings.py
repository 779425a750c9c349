"""Reads transformers' generation config: what `generate` honours, and what it refuses."""

import math
import numbers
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
    max_length: int | None = None
    max_new_tokens: int | None = None
    min_length: int = 0
    min_new_tokens: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    num_return_sequences: int = 1
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    renormalize_logits: bool = False
    return_log_probs: bool = False

    @property
    def filler(self) -> int:
        """What follows the end of a text. transformers' beam search takes a padding token of 0 for none."""
        if self.num_beams > 1 and self.eos_token_id:
            return self.pad_token_id or self.eos_token_id[0]
        return self.pad_token_id or 0


_UNSUPPORTED = {
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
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

_UNSUPPORTED_IN_SAMPLING = {"typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}

_UNSUPPORTED_WITH_BEAMS = {"num_beam_groups": 1}

SETTING_NAMES = frozenset({*Settings._fields, *_UNSUPPORTED, *_UNSUPPORTED_IN_SAMPLING, *_UNSUPPORTED_WITH_BEAMS})

_COUNTS = ("max_length", "max_new_tokens", "num_return_sequences", "num_beams")


def read_settings(config: Mapping[str, Any], overrides: Mapping[str, Any], samples: bool = False) -> Settings:
    """`overrides` are the caller's. As in transformers, None turns a setting of the config off."""
    merged = {name: value for name, value in {**config, **overrides}.items() if value is not None}
    settings = Settings(**{name: _parsed(name, merged[name]) for name in Settings._fields if name in merged})
    unsupported = _UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if samples else {})
    unsupported |= _UNSUPPORTED_WITH_BEAMS if settings.num_beams > 1 else {}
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
    wanted, beams = settings.num_return_sequences, settings.num_beams
    if wanted > beams and (beams > 1 or not samples):
        raise InputError(
            f"`num_return_sequences={wanted}` needs at least as many beams, or sampling without beams. "
            f"Pass `num_beams={wanted}` or `num_return_sequences={beams}`."
        )
    if settings.pad_token_id is None and settings.eos_token_id:
        return settings._replace(pad_token_id=settings.eos_token_id[0])
    return settings


def checked_count(name: str, count: Any) -> int:
    if not isinstance(count, numbers.Integral) or count < 1:
        raise InputError(f"`{name}` must be a positive integer, but is {count!r}.")
    return int(count)


def _parsed(name: str, value: Any) -> Any:
    default = Settings._field_defaults[name]
    if name in _COUNTS:
        return checked_count(name, value)
    if isinstance(default, bool):
        choices = (True, False, "never") if name == "early_stopping" else (True, False)
        if value not in choices:
            raise InputError(f"`{name}` must be one of {choices}, but is {value!r}.")
        return choices[choices.index(value)]
    if isinstance(default, float):
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise InputError(f"`{name}` must be a number, but is {value!r}.")
        if name == "repetition_penalty" and value <= 0:
            raise InputError(f"`repetition_penalty` must be positive, but is {value}.")
        return float(value)
    if name == "bad_words_ids":
        return tuple(_integers(name, word) for word in value)
    integers = _integers(name, value)
    if default == ():
        return integers
    if len(integers) != 1:
        raise InputError(f"`{name}` must be one integer, but is {value!r}.")
    return integers[0]


def _integers(name: str, value: Any) -> tuple[int, ...]:
    array = np.ravel(value)
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"`{name}` takes integers, but is {value!r}.")
    return tuple(array.tolist())
