"""Captures one step of generation: the model's own code, run with a cache of fixed size."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from converters.common.errors import ConversionError
from converters.frontends.pairing import TrainingFailure
from converters.frontends.torch.exported_cached import add_cached_methods
from converters.frontends.torch.live import operators
from converters.frontends.torch.live.exporting import cause_of, export, modules_of, without_drawing
from converters.frontends.torch.live.inputs import Example
from converters.frontends.torch.live.observer import Observer, Progress
from converters.frontends.torch.live.training import without_weights
from converters.frontends.transformers.patches import with_shared_keys, without_cache
from converters.frontends.transformers.positions import length_limits
from converters.frontends.transformers.rules import first_steps, generation_rules, prompt_in
from converters.frontends.transformers.running import Inputs, are_equal, cache_name, parameters_of, run, tokens_name
from converters.graph.provenance import DecodingStep
from converters.graph.units import Unit

_HALF = torch.bfloat16, torch.float16

_TOKENS, _EMPTY_SLOTS = 6, 13
"""The length of the example's text, and the room that its cache has beyond that."""


def capture_step(module: Any, inputs: Inputs, root: Unit) -> DecodingStep | None:
    """Adds the graphs for a cache to `root`'s units, if it can. `inputs` are the examples for the model's `forward`.

    None if it does not generate, with a cache or without one.
    """
    if not module.can_generate() or tokens_name(module) not in inputs:
        return None
    rules = generation_rules(module, inputs)
    if rules.refusal:
        return rules
    failures = []
    # Keys that end with the newest need a copy of the cache at each step, so they come second.
    for aligns_right in (False, True):
        try:
            with without_cache(module), without_drawing(module):
                module.eval()
                return _capture(module, inputs, root, rules._replace(aligns_right=aligns_right))
        except _OtherCache as error:
            return rules._replace(failure=str(error))
        except (ConversionError, TrainingFailure) as error:
            failures.append(str(error))
        except Exception as error:
            failures.append(f"with a cache {cause_of(error)}")
    return rules._replace(failure=failures[0])


class _OtherCache(Exception):
    pass


Store = Callable[[torch.Tensor, Any], torch.Tensor]
"""Takes the keys or the values of the new tokens and the length of the cache, and returns those of all tokens."""


class _FixedLayer(cache_utils.StaticLayer):
    """One layer's cache. It keeps no tensor of that layer, so equal blocks stay equal and are traced once."""

    def __init__(self, store: Store, start: Any, length: Any, is_sliding: bool) -> None:
        cache_utils.CacheLayerMixin.__init__(self)
        self._store, self._start, self._count = store, start, None
        self.max_cache_len = length
        self.is_sliding = is_sliding  # the mask hides what lies outside the window
        self.is_initialized = True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self._count = keys.shape[2]
        return self._store(keys, self.max_cache_len), self._store(values, self.max_cache_len)

    def get_seq_length(self) -> Any:
        """The inherited method may count the keys that are not zero, which those of padding can be."""
        return self._start if self._count is None else self._start + self._count


class _RealCache:
    """Does in PyTorch what `ops/decoding.py` will do for one step."""

    def __init__(self, arrays: list[torch.Tensor], aligns_right: bool) -> None:
        self._remaining, self._aligns_right = iter(arrays), aligns_right
        self.written: list[torch.Tensor] = []

    def store(self, new: torch.Tensor, length: int) -> torch.Tensor:
        self.written.append(torch.cat([next(self._remaining, new[:, :, :0]), new], dim=2))
        return _padded(self.written[-1], length, on_left=self._aligns_right)


def _padded(keys: torch.Tensor, length: int, on_left: bool) -> torch.Tensor:
    missing = length - keys.shape[2]
    return torch.nn.functional.pad(keys, (0, 0, missing, 0) if on_left else (0, 0, 0, missing))


class _Uncached(cache_utils.DynamicLayer):
    """For attention to the encoder. `generate` itself moves those projections out of its loop."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return keys, values


class _RangesOfKnownLength(TorchFunctionMode):
    """Computes `arange(start, start + count)` as `start + arange(count)`, whose size does not depend on a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._sums: list[tuple[torch.Tensor, torch.Tensor, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.arange and len(args) == 2:
            for end, start, count in self._sums:
                if args[0] is start and args[1] is end:
                    steps = torch.arange(count, **kwargs)
                    return steps + start.to(steps.dtype)
        result = func(*args, **kwargs)
        match getattr(func, "__name__", ""), args:
            case "add" | "__add__" | "__radd__", [torch.Tensor(ndim=0) as start, (int() | torch.SymInt()) as count]:
                self._sums.append((result, start, count))
        return result


class _InFloat32(TorchFunctionMode):
    """Widens each weight while it is used, so that no float32 copy of the model is held."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        def widen(x: torch.Tensor) -> torch.Tensor:
            return x.float() if x.dtype in _HALF else x

        args, kwargs = pytree.tree_map_only(torch.Tensor, widen, (args, kwargs))
        return func(*args, **kwargs or {})


class _Step:
    """The function that the root's `_cached_forward` records. Of `slots`, it reads only the length."""

    def __init__(self, module: Any, inputs: Inputs, aligns_right: bool) -> None:
        self._forward, self._parameters = module.forward, parameters_of(module)
        self._is_encoder_decoder = module.config.is_encoder_decoder
        self._cache_name = cache_name(module)
        self.aligns_right = aligns_right
        self.store: Store = operators.cached

        self.outputs = run(module, inputs | {"use_cache": True, "return_dict": True})
        cache = self.outputs.get(self._cache_name)
        self.layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
        kinds = {type(layer) for layer in self.layers}
        if not kinds or not kinds <= {cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer}:
            raise _OtherCache("its cache is not one of keys and values alone")
        self.layers = [layer for layer in self.layers if layer.is_initialized]

    def __call__(self, tokens: Any, start: Any, slots: Any, context: Inputs) -> Any:
        if self.aligns_right:
            start = slots.shape[0] - tokens.shape[1]
        layers = [_FixedLayer(self.store, start, slots.shape[0], like.is_sliding) for like in self.layers]
        fixed = cache_utils.Cache(layers=list(layers))
        inputs = {name: x for name, x in context.items() if name != "encoded"}
        if self._is_encoder_decoder:
            fixed = cache_utils.EncoderDecoderCache(fixed, cache_utils.Cache(layers=[_Uncached() for _ in layers]))
            inputs |= {"decoder_input_ids": tokens, "encoder_outputs": BaseModelOutput(context["encoded"])}
        else:
            inputs["input_ids"] = tokens
        if "position_ids" not in self._parameters:
            inputs.pop("position_ids", None)
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = 1
        logits = self._forward(**inputs, **{self._cache_name: fixed}, use_cache=True, return_dict=True).logits
        return logits[:, -1]


class _Trial(NamedTuple):
    """Tokens for a step to read, and the logits that must follow the last."""

    tokens: torch.Tensor
    positions: torch.Tensor
    expected: torch.Tensor
    cache: list[torch.Tensor]
    """The keys and the values of the first tokens, if `forward` has read those."""
    from_encoder: Inputs

    def arguments(self, start: int, end: int, length: int, aligns_right: bool) -> Inputs:
        """For the step that reads the tokens from `start` to `end`, with a cache of that length."""
        slots = torch.arange(length, device=self.tokens.device)
        is_filled = slots >= length - end if aligns_right else slots < end
        mask, positions = is_filled.long().repeat(len(self.tokens), 1), self.positions[..., start:end]
        context = self.from_encoder or {"attention_mask": mask, "position_ids": positions.contiguous()}
        if self.from_encoder and aligns_right:  # otherwise the empty slots lie in the future, which is hidden anyway
            context = context | {"decoder_attention_mask": mask}
        tokens = self.tokens[:, start:end].contiguous()
        return {"tokens": tokens, "start": slots.new_tensor(start), "slots": slots, "context": context}


def _capture(module: Any, inputs: Inputs, root: Unit, rules: DecodingStep) -> DecodingStep:
    # A router's loss is of no use here, and cannot be computed with the mask of a cache.
    if getattr(config := module.config.get_text_config(), "output_router_logits", False):
        config.output_router_logits = False
    inputs = _plain_inputs(module, inputs, rules.takes_media)
    step = _Step(module, inputs, rules.aligns_right)
    # In half precision, the rounding of many layers would look like a fault of the cache.
    is_half = module.dtype in _HALF
    with _InFloat32() if is_half else contextlib.nullcontext():
        outputs = run(module, inputs | {"return_dict": True}) if is_half and not rules.takes_media else step.outputs
        trial = _after_media(module, inputs, rules) if rules.takes_media else _of_text(module, inputs, outputs)
        _check(step, trial, _telling_length(module, inputs) or trial.tokens.shape[1] + _EMPTY_SLOTS)
    example = _example(step, trial)

    # The model itself is the root of the export, so that its tensors and its submodules keep their names.
    observer = Observer(modules_of(module), Progress(type(module).__name__), bounds_sizes=False)
    module.forward = step
    with with_shared_keys(), _RangesOfKnownLength():
        exported = export(module, example, observer)
    known_modules = add_cached_methods(root, without_weights(exported))
    return rules._replace(context=tuple(example.kwargs["context"]), known_modules=known_modules)


def _plain_inputs(module: Any, examples: Inputs, takes_media: bool) -> Inputs:
    """The examples may be the user's. These have no padding, and sizes that the exporter can keep free."""
    inputs = prompt_in(module, examples)
    if takes_media:
        return inputs
    if module.config.is_encoder_decoder and isinstance(mask := examples.get("attention_mask"), torch.Tensor):
        inputs["attention_mask"] = torch.ones_like(mask)
    name = tokens_name(module)
    inputs[name] = inputs[name].repeat(1, _TOKENS)[:, :_TOKENS]
    return {name: torch.cat([x[:1], x[-1:]]) for name, x in inputs.items()}


def _in_order(tokens: torch.Tensor) -> torch.Tensor:
    return torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)


def _of_text(module: Any, inputs: Inputs, outputs: Any) -> _Trial:
    """The step reads all tokens, and must give the `outputs` of `forward`."""
    from_encoder = {}
    if module.config.is_encoder_decoder:
        from_encoder["encoded"] = outputs.encoder_last_hidden_state
        from_encoder |= {name: x for name, x in inputs.items() if name == "attention_mask"}
    tokens = inputs[tokens_name(module)]
    return _Trial(tokens, _in_order(tokens), outputs.logits[:, -1], [], from_encoder)


def _after_media(module: Any, inputs: Inputs, rules: DecodingStep) -> _Trial:
    """`forward` reads the prompt. The step reads two more tokens, and must give what transformers does after them."""
    generated = first_steps(module, inputs, use_cache=True, max_new_tokens=3, min_new_tokens=3)
    if generated is None:
        raise _OtherCache("transformers cannot generate from its example inputs")
    given: Inputs = {}
    text_model = module.get_submodule(rules.text_model)
    with text_model.register_forward_pre_hook(lambda _, args, kwargs: given.update(kwargs), with_kwargs=True):
        cache = run(module, inputs | {"use_cache": True, "return_dict": True})[cache_name(module)]

    prompt = inputs["input_ids"]
    positions = _in_order(prompt) if given.get("position_ids") is None else given["position_ids"]
    positions = positions.expand(*positions.shape[:-2], *prompt.shape)
    positions = torch.cat([positions, positions[..., -1:] + 1, positions[..., -1:] + 2], dim=-1)
    # A layer with a window has dropped its first keys.
    kept = (x for layer in cache.layers if layer.is_initialized for x in (layer.keys, layer.values))
    arrays = [_padded(x, prompt.shape[1], on_left=True) for x in kept]
    return _Trial(generated.sequences[:, :-1], positions, generated.logits[-1], arrays, {})


def _telling_length(module: Any, inputs: Inputs) -> int | None:
    """Code that was not written for empty slots may take its window from the last slot. Only many slots show that."""
    if module._can_compile_fullgraph or inputs.keys() != {"input_ids"}:
        return None
    limit = length_limits(module, inputs).get("input_ids", 0)
    return limit if limit > _TOKENS + _EMPTY_SLOTS else None


def _check(step: _Step, trial: _Trial, length: int) -> None:
    """Runs the trial with a cache of that length. If the cache starts empty, a first step fills one slot."""
    end = trial.tokens.shape[1]
    parts = [(trial.cache[0].shape[2], end)] if trial.cache else [(0, 1), (1, end)]
    arrays = trial.cache
    for start, stop in parts:
        cache = _RealCache(arrays, step.aligns_right)
        with torch.no_grad(), mock.patch.object(step, "store", cache.store):
            logits = step(**trial.arguments(start, stop, length, step.aligns_right))
        arrays = cache.written
    if not are_equal(logits, trial.expected):
        raise ConversionError("it gives other logits with a cache of fixed size")


def _example(step: _Step, trial: _Trial) -> Example:
    if trial.from_encoder:  # in the model's own dtype
        trial = trial._replace(from_encoder=trial.from_encoder | {"encoded": step.outputs.encoder_last_hidden_state})
    rows = [0, -1]  # the exporter would fix a batch of one
    trial = trial._replace(tokens=trial.tokens[rows], positions=trial.positions[..., rows, :])
    end = trial.tokens.shape[1]
    kwargs = trial.arguments(1, end, end + _EMPTY_SLOTS, step.aligns_right)

    free, if_possible = torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO
    dynamic_shapes = {
        "tokens": {0: free, 1: free},
        "start": None,
        "slots": {0: free},
        "context": {name: dict.fromkeys(range(x.ndim), if_possible) for name, x in kwargs["context"].items()},
    }
    return Example((), kwargs, [], dynamic_shapes)
