"""Finds where a model's `generate` does more than continue a prompt with `forward`, by watching it choose a token."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

from converters.frontends.torch.live.exporting import quietly, without_drawing
from converters.frontends.transformers.patches import frequency_switches, without_cache
from converters.frontends.transformers.running import (
    Inputs,
    are_equal,
    cache_name,
    parameters_of,
    tokens_name,
    try_to_run,
)
from converters.graph.provenance import DecodingStep

_DECODING_METHODS = ("generate", "_sample", "_get_logits_processor", "_get_stopping_criteria")
_NOT_IN_A_PROMPT = ("labels", "position_ids", "decoder_attention_mask", "attention_mask")


def prompt_in(module: Any, examples: Inputs) -> Inputs:
    """Those of the examples for `forward` that its `generate` would get, without their mask."""
    inputs = {name: x for name, x in examples.items() if name not in _NOT_IN_A_PROMPT and isinstance(x, torch.Tensor)}
    # Beside images, the token types tell which tokens stand for those.
    if module.config.is_encoder_decoder or inputs.keys() <= {"input_ids", "token_type_ids"}:
        inputs.pop("token_type_ids", None)
    return inputs


def generation_rules(module: Any, examples: Inputs) -> DecodingStep:
    """A step that has no graph yet. `examples` are those for the model's `forward`."""
    inputs = prompt_in(module, examples)
    name, is_encoder_decoder = tokens_name(module), module.config.is_encoder_decoder
    takes_media = not is_encoder_decoder and len(inputs) > 1
    if is_encoder_decoder:  # a prompt that lacks the start token
        inputs[name] = inputs[name].new_full((len(inputs[name]), 2), _start_token(module) ^ 1)

    plain = first_steps(module, inputs)
    has_own_generate = _has_own_generate(module)
    if has_own_generate:
        # An encoder-decoder's may do no more than make a prompt, and the caller can pass that instead.
        own = first_steps(module, inputs, module.generate) if is_encoder_decoder else None
        if own is None or plain is None or not are_equal(own.scores, plain.scores):
            return DecodingStep(refusal=f"{type(module).__name__} has a `generate` of its own")

    adds_start_token = is_encoder_decoder
    if plain is not None:
        prompt = plain.sequences[:, :-1]
        adds_start_token = prompt.shape[1] > inputs[name].shape[1]
        if refusal := _departure_from_forward(module, inputs | {name: prompt}, plain.logits[0], takes_media):
            return DecodingStep(refusal=refusal)

    short_length, rope_type = min(frequency_switches(module), default=(None, ""))
    text_model = module.get_decoder() if takes_media else module
    return DecodingStep(
        needs_prompt=has_own_generate,
        adds_start_token=adds_start_token,
        takes_positions="position_ids" in parameters_of(module),
        masks_encoder_padding=is_encoder_decoder and _masks_encoder_padding(module, inputs),
        penalises_padding=not is_encoder_decoder and _penalises_padding(module, inputs["input_ids"]),
        short_length=short_length,
        rereads_long_text=short_length is not None and _drops_cache_at(module, inputs, short_length + 1),
        rescales_long_text=rope_type == "dynamic",
        takes_media=takes_media,
        text_model=next((path for path, inner in module.named_modules() if inner is text_model), ""),
    )


def _has_own_generate(module: Any) -> bool:
    """It may be its class's, or one that a repository's code has assigned."""
    methods = (name for name in _DECODING_METHODS if hasattr(transformers.GenerationMixin, name))
    return any(
        getattr(getattr(module, name), "__func__", None) is not getattr(transformers.GenerationMixin, name)
        for name in methods
    )


def _start_token(module: Any) -> int:
    start = module.generation_config.decoder_start_token_id
    return start if isinstance(start, int) else 0


def first_steps(module: Any, inputs: Inputs, generate: Callable[..., Any] | None = None, **settings: Any) -> Any:
    """Has transformers generate with these `settings` alone, by default one token. None if that fails."""
    generate = generate or functools.partial(transformers.GenerationMixin.generate, module)
    settings = {"max_new_tokens": 1, "use_cache": False} | settings
    inputs = {name: x.clone() for name, x in inputs.items()}
    if not module.config.is_encoder_decoder and "attention_mask" in parameters_of(module):
        # Without a mask, any padding token among the examples would be hidden.
        inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    reports = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
    with quietly(), without_cache(module), without_drawing(module), torch.no_grad():
        module.eval()
        module.generation_config = transformers.GenerationConfig(
            decoder_start_token_id=_start_token(module), eos_token_id=0, pad_token_id=0
        )
        try:
            result = generate(**inputs, **reports, **settings)
        except Exception:
            return None
    return result if hasattr(result, "scores") else None


def _departure_from_forward(module: Any, inputs: Inputs, first_logits: torch.Tensor, takes_media: bool) -> str:
    """Why the logits of `forward` cannot take the place of those that the model's `generate` chooses from."""
    model, name = type(module).__name__, tokens_name(module)
    inputs = inputs | {"return_dict": True}
    outputs = try_to_run(module, inputs)
    if outputs is None or not are_equal(outputs.logits[:, -1], first_logits):
        return f"when {model} generates, it passes `forward` more than its tokens, or other ones"
    if takes_media:  # its prompt may be read as a whole
        return ""
    other_end = inputs[name].clone()
    other_end[:, -1] = (other_end[:, -1] == 0).long()
    with_other_end = try_to_run(module, inputs | {name: other_end})
    if with_other_end is not None and not are_equal(outputs.logits[:, :-1], with_other_end.logits[:, :-1]):
        return f"the tokens of {model} attend to later ones"
    return ""


def _masks_encoder_padding(module: Any, inputs: Inputs) -> bool:
    if "input_ids" not in inputs:
        return False
    padded = inputs | {"input_ids": inputs["input_ids"].clone()}
    padded["input_ids"][:, 1::2] = 0
    # The padding token is never hidden if it is also the end token.
    shown, maybe_hidden = (first_steps(module, padded, eos_token_id=end) for end in (0, 1))
    return shown is not None and maybe_hidden is not None and not torch.equal(shown.logits[0], maybe_hidden.logits[0])


def _penalises_padding(module: Any, tokens: torch.Tensor) -> bool:
    # Of two tokens, at most one is the model's own padding token, whose logit may be 0 with any penalty.
    tokens = tokens.clamp(min=2)
    ids = torch.cat([torch.arange(2, device=tokens.device).expand(len(tokens), 2), tokens], dim=1)
    padded = {"input_ids": ids, "attention_mask": (ids >= 2).long()}
    step = first_steps(module, padded, repetition_penalty=2.0)
    return step is not None and not torch.equal(step.scores[0][:, :2], step.logits[0][:, :2])


def _drops_cache_at(module: Any, inputs: Inputs, length: int) -> bool:
    """Whether the model's `generate` starts afresh when its text reaches this length."""
    if module.generation_config.use_cache is False:
        return True
    name = tokens_name(module)
    first_token = inputs[name][:, :1]
    outputs = try_to_run(module, inputs | {name: first_token, "use_cache": True, "return_dict": True})
    if outputs is None or outputs.get(cache_name(module)) is None:
        return False
    given = {cache_name(module): outputs[cache_name(module)], "cache_position": first_token.new_ones(1)}
    prepared = module.prepare_inputs_for_generation(first_token.repeat(1, length), **given)
    return prepared.get(cache_name(module)) is None
