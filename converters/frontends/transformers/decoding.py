"""Captures one step of generation: the model's own code, run with a cache of fixed size."""

import contextlib
from collections.abc import Callable
from typing import Any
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
from converters.frontends.transformers.rules import generation_rules
from converters.frontends.transformers.running import Inputs, are_equal, cache_name, parameters_of, run, tokens_name
from converters.graph.provenance import DecodingStep
from converters.graph.units import Unit

_HALF = torch.bfloat16, torch.float16

_TOKENS, _SLOTS = 6, 19
"""The lengths of the example's text and of its cache."""


def capture_step(module: Any, inputs: Inputs, root: Unit) -> DecodingStep | None:
    """Adds the graphs for a cache to `root`'s units, if it can. `inputs` are the examples for the model's `forward`.

    None if it does not generate, with a cache or without one.
    """
    if not module.can_generate() or tokens_name(module) not in inputs:
        return None
    rules = generation_rules(module, inputs)
    if rules.refusal:
        return rules
    try:
        with without_cache(module), without_drawing(module):
            module.eval()
            return _capture(module, inputs, root, rules)
    except (ConversionError, TrainingFailure) as error:
        return rules._replace(failure=str(error))
    except Exception as error:
        return rules._replace(failure=f"with a cache {cause_of(error)}")


Store = Callable[[torch.Tensor, Any], torch.Tensor]
"""Takes the keys or the values of the new tokens and the length of the cache, and returns those of all tokens."""


class _FixedLayer(cache_utils.StaticLayer):
    """One layer's cache. It keeps no tensor of that layer, so equal blocks stay equal and are traced once."""

    def __init__(self, store: Store, start: torch.Tensor, length: Any, is_sliding: bool) -> None:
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

    def __init__(self, arrays: list[torch.Tensor], start: int) -> None:
        self._remaining, self._start = iter(arrays), start
        self.written: list[torch.Tensor] = []

    def store(self, new: torch.Tensor, length: int) -> torch.Tensor:
        old = next(self._remaining, new.new_zeros(*new.shape[:2], length, new.shape[3]))
        self.written.append(old.slice_scatter(new, 2, self._start, self._start + new.shape[2]))
        return self.written[-1]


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

    def __init__(self, module: Any, inputs: Inputs) -> None:
        self._forward, self._parameters = module.forward, parameters_of(module)
        self._is_encoder_decoder = module.config.is_encoder_decoder
        self._cache_name = cache_name(module)
        self.store: Store = operators.cached

        self.outputs = run(module, inputs | {"use_cache": True, "return_dict": True})
        cache = self.outputs.get(self._cache_name)
        self.layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
        kinds = {type(layer) for layer in self.layers}
        if not kinds or not kinds <= {cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer}:
            raise ConversionError("its cache is not one of keys and values alone")
        self.layers = [layer for layer in self.layers if layer.is_initialized]

    def __call__(self, tokens: Any, start: Any, slots: Any, context: Inputs) -> Any:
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


def _capture(module: Any, inputs: Inputs, root: Unit, rules: DecodingStep) -> DecodingStep:
    inputs = _plain_inputs(module, inputs)
    step = _Step(module, inputs)
    example = _checked_example(module, step, inputs)

    # The model itself is the root of the export, so that its tensors and its submodules keep their names.
    observer = Observer(modules_of(module), Progress(type(module).__name__), bounds_sizes=False)
    module.forward = step
    with with_shared_keys(), _RangesOfKnownLength():
        exported = export(module, example, observer)
    known_modules = add_cached_methods(root, without_weights(exported))
    return rules._replace(context=tuple(example.kwargs["context"]), known_modules=known_modules)


def _plain_inputs(module: Any, examples: Inputs) -> Inputs:
    """The examples may be the user's. These have no padding, and sizes that the exporter can keep free."""
    unneeded = {"labels", "token_type_ids", "position_ids", "decoder_attention_mask"}
    inputs = {name: x for name, x in examples.items() if name not in unneeded and isinstance(x, torch.Tensor)}
    if not module.config.is_encoder_decoder:
        inputs.pop("attention_mask", None)
        if inputs.keys() != {"input_ids"}:
            raise ConversionError("it takes more than text")
    elif "attention_mask" in inputs:
        inputs["attention_mask"] = torch.ones_like(inputs["attention_mask"])
    name = tokens_name(module)
    inputs[name] = inputs[name].repeat(1, _TOKENS)[:, :_TOKENS]
    return {name: torch.cat([x[:1], x[-1:]]) for name, x in inputs.items()}


def _checked_example(module: Any, step: _Step, inputs: Inputs) -> Example:
    """Runs the example's tokens through the cache in two parts, which must give the logits that they give at once."""
    tokens = inputs[tokens_name(module)]
    (batch, length), device = tokens.shape, tokens.device
    slots = torch.arange(_SLOTS, device=device).repeat(batch, 1)
    cache, outputs = _RealCache([], 0), step.outputs
    # In half precision, the rounding of many layers would look like a fault of the cache.
    is_half = module.dtype in _HALF
    widening = _InFloat32() if is_half else contextlib.nullcontext()
    if is_half:
        with widening:
            outputs = run(module, inputs | {"return_dict": True})
    for start, end in ((0, 1), (1, length)):
        if module.config.is_encoder_decoder:
            context = {"encoded": outputs.encoder_last_hidden_state}
            context |= _encoder_mask(module, inputs)
        else:
            context = {"attention_mask": (slots < end).long(), "position_ids": slots[:, start:end].clone()}
        kwargs = {"tokens": tokens[:, start:end].clone(), "start": torch.tensor(start, device=device)}
        kwargs |= {"slots": slots[0].clone(), "context": context}
        cache = _RealCache(cache.written, start)
        with torch.no_grad(), widening, mock.patch.object(step, "store", cache.store):
            logits = step(**kwargs)
    if not are_equal(logits, outputs.logits[:, -1]):
        raise ConversionError("it gives other logits with a cache of fixed size")
    if module.config.is_encoder_decoder:
        context["encoded"] = step.outputs.encoder_last_hidden_state  # in the model's own dtype

    free, if_possible = torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO
    dynamic_shapes = {
        "tokens": {0: free, 1: free},
        "start": None,
        "slots": {0: free},
        "context": {name: dict.fromkeys(range(x.ndim), if_possible) for name, x in context.items()},
    }
    return Example((), kwargs, [], dynamic_shapes)


def _encoder_mask(module: Any, inputs: Inputs) -> Inputs:
    """The mask of the encoder's input, if the model takes one. Its decoder may read that too."""
    return {"attention_mask": inputs["attention_mask"]} if "attention_mask" in inputs else {}
