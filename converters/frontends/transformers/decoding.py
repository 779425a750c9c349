"""Captures one step of generation: the model's own code, run with a cache of fixed size."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from converters.errors import ConversionError
from converters.frontends.pairing import TrainingFailure
from converters.frontends.torch.exported import Recording, record
from converters.frontends.torch.live.exporting import cause_of, export, modules_of, without_drawing
from converters.frontends.torch.live.inputs import Example
from converters.frontends.torch.live.observer import Observer, Progress
from converters.frontends.torch.live.training import _without_weights
from converters.frontends.transformers.patches import with_shared_keys, without_cache
from converters.frontends.transformers.rules import generation_rules
from converters.frontends.transformers.running import Inputs, are_equal, cache_name, parameters_of, run, tokens_name
from converters.graph.calls import Call
from converters.graph.nodes import Argument, Graph, Literal, Node, Ref, substitute
from converters.graph.units import Tensor, constant
from converters.passes.support import missing_operator
from converters.provenance import DecodingStep, SourceTensor

_TOKENS, _SLOTS = 6, 19
"""The lengths of the example's text and of its cache."""


def capture_step(module: Any, inputs: Inputs) -> DecodingStep | None:
    """`inputs` are the examples for its `forward`. None if it does not generate, with a cache or without one."""
    if not module.can_generate() or tokens_name(module) not in inputs:
        return None
    rules = generation_rules(module, inputs)
    if rules.refusal:
        return rules
    try:
        with without_cache(module), without_drawing(module):
            module.eval()
            return _capture(module, inputs, rules)
    except (ConversionError, TrainingFailure) as error:
        return rules._replace(failure=str(error))
    except Exception as error:
        return rules._replace(failure=f"with a cache {cause_of(error)}")


class _FixedLayer(cache_utils.StaticLayer):
    """One layer's cache. Its tensors and its position are inputs of the step, and it writes to none of them."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, position: torch.Tensor, is_sliding: bool) -> None:
        cache_utils.CacheLayerMixin.__init__(self)
        self.keys, self.values, self.cumulative_length = keys, values, position
        self.max_cache_len = keys.shape[2]
        self.is_sliding = is_sliding  # the mask hides what lies outside the window
        self.is_initialized = True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        slots = self.cumulative_length + torch.arange(keys.shape[2], device=keys.device)
        self.keys = self.keys.index_copy(2, slots, keys)
        self.values = self.values.index_copy(2, slots, values)
        self.cumulative_length = self.cumulative_length + keys.shape[2]
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        """The inherited method may count the keys that are not zero, which those of padding can be."""
        return self.cumulative_length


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


class _Step:
    """The function that `DecodingStep.graph` records."""

    def __init__(self, module: Any, inputs: Inputs) -> None:
        self._forward, self._parameters = module.forward, parameters_of(module)
        self._is_encoder_decoder = module.config.is_encoder_decoder
        self._cache_name = cache_name(module)

        self.outputs = run(module, inputs | {"use_cache": True, "return_dict": True})
        cache = self.outputs.get(self._cache_name)
        self.layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
        kinds = {type(layer) for layer in self.layers}
        if not kinds or not kinds <= {cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer}:
            raise ConversionError("its cache is not one of keys and values alone")
        self.layers = [layer for layer in self.layers if layer.is_initialized]

    def __call__(self, tokens: Any, start: Any, cache: Any, context: Inputs) -> tuple[Any, list]:
        pairs = zip(cache, self.layers, strict=True)
        layers = [_FixedLayer(keys, values, start, like.is_sliding) for (keys, values), like in pairs]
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
        return logits[:, -1], [(layer.keys, layer.values) for layer in layers]


def _capture(module: Any, inputs: Inputs, rules: DecodingStep) -> DecodingStep:
    inputs = _plain_inputs(module, inputs)
    step = _Step(module, inputs)
    example = _checked_example(module, step, inputs)

    # The model itself is the root of the export, so that its tensors and its submodules keep their names.
    observer = Observer(modules_of(module), Progress(type(module).__name__), bounds_sizes=False)
    module.forward = step
    with with_shared_keys(), _RangesOfKnownLength():
        program = export(module, example, observer).program
    exported = _without_weights(program)

    def find_tensor(name: str, kind: str, requires_grad: bool) -> Argument:
        if kind != "tensor_constant":
            return SourceTensor(name)
        # Each export numbers the tensors that the code makes, so their names mean nothing in the finished model.
        array = exported.constants[name]
        is_made_in_the_code = name.rpartition(".")[2].startswith("lifted_tensor")
        if is_made_in_the_code or not isinstance(constant(name, array), Tensor):
            return Literal.of(array)
        return SourceTensor(name)

    recording = record(exported, find_tensor)
    graph, modules = _flat_graph(recording)
    if missing := next(filter(None, map(missing_operator, graph.walk())), None):
        raise ConversionError(f"with a cache it needs the operator `{missing}`")
    return rules._replace(
        graph=graph,
        context=tuple(example.kwargs["context"]),
        cache_sizes=tuple(
            (x.keys.shape[1], x.keys.shape[3], x.values.shape[1], x.values.shape[3]) for x in step.layers
        ),
        modules=tuple((path, "") for path in modules),
    )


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
    cache = [
        tuple(x.new_zeros(batch, x.shape[1], slots.shape[1], x.shape[3]) for x in (layer.keys, layer.values))
        for layer in step.layers
    ]
    for start, end in ((0, 1), (1, length)):
        if module.config.is_encoder_decoder:
            context = {"encoded": step.outputs.encoder_last_hidden_state}
            context |= _encoder_mask(module, inputs)
        else:
            context = {"attention_mask": (slots < end).long(), "position_ids": slots[:, start:end].clone()}
        kwargs = {"tokens": tokens[:, start:end].clone(), "start": torch.tensor(start, device=device)}
        kwargs |= {"cache": cache, "context": context}
        with torch.no_grad():
            logits, cache = step(**kwargs)
    if not are_equal(logits, step.outputs.logits[:, -1]):
        raise ConversionError("it gives other logits with a cache of fixed size")

    free, if_possible = torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO
    dynamic_shapes = {
        "tokens": {0: free, 1: free},
        "start": None,
        "cache": [({0: free, 2: free}, {0: free, 2: free}) for _ in cache],
        "context": {name: dict.fromkeys(range(x.ndim), if_possible) for name, x in context.items()},
    }
    return Example((), kwargs, [], dynamic_shapes)


def _encoder_mask(module: Any, inputs: Inputs) -> Inputs:
    """The mask of the encoder's input, if the model takes one. Its decoder may read that too."""
    return {"attention_mask": inputs["attention_mask"]} if "attention_mask" in inputs else {}


def _flat_graph(recording: Recording) -> tuple[Graph, list[str]]:
    """Also returns the paths of the modules whose code it holds."""
    nodes: list[Node] = list(recording.entry.nodes)
    modules: dict[str, None] = {}
    cache = {value for place, value in recording.outputs.items() if place[0] == 1}

    def add(call: Call) -> None:
        def read_here(leaf: Argument) -> Argument:
            return SourceTensor(leaf.name, call.path) if isinstance(leaf, SourceTensor) else leaf

        modules[call.path] = None
        for step in call.steps:
            if isinstance(step, Call):
                add(step)
            elif isinstance(step, Node) and step.op == "index_copy" and Ref(str(step.target)) in cache:
                old, _, _, new = step.args
                nodes.append(Node("fusedops.write_cache", (old, new, Ref("start")), {}, step.target))
            else:
                nodes.append(substitute(step, read_here))

    add(recording.run)
    logits, *written = recording.outputs.values()
    pairs = tuple(zip(written[::2], written[1::2], strict=True))
    return recording.entry.replace(nodes=tuple(nodes), output=(logits, pairs)), list(filter(None, modules))
