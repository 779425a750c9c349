"""Captures a live `paddle.nn.Layer`, by letting Paddle export it in each mode."""

import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from converters.common.caveats import Caveat
from converters.common.errors import ConversionError
from converters.common.trees import nested_map
from converters.formats import paddle_model
from converters.formats.arrays import to_numpy
from converters.formats.paddle_program import Program
from converters.frontends.observing import (
    CAPTURE_LOCK,
    FIXED_DRAW,
    HOST_RANDOMNESS,
    Modules,
    is_computed_weight,
    noting_host_draws,
    noting_python_state,
    preserved,
)
from converters.frontends.paddle import convert
from converters.frontends.paddle.patches import keeping_modes, safe_export
from converters.frontends.paddle.quantization import moving_ranges
from converters.frontends.paddle.training import add_training
from converters.frontends.pairing import OTHER_OUTPUTS, TrainingFailure
from converters.frontends.signatures import in_signature_order, positional_names, positional_parameters, shapes_by_name
from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.nodes import Argument, Graph, Items, Node, Ref
from converters.graph.provenance import UnusedTensor
from converters.graph.units import Unit


@dataclasses.dataclass(frozen=True)
class _Place:
    """Stands in a nest for the tensor with this position among the program's inputs or outputs."""

    index: int


def _flatten(nest: Any) -> tuple[Any, list[Any]]:
    tensors: list[Any] = []

    def take(leaf: Any) -> Any:
        if not hasattr(leaf, "shape") or isinstance(leaf, np.generic):
            return leaf
        tensors.append(leaf)
        return _Place(len(tensors) - 1)

    return nested_map(take, nest), tensors


def _fill(nest: Any, tensors: Sequence[Any]) -> Any:
    return nested_map(lambda leaf: tensors[leaf.index] if isinstance(leaf, _Place) else leaf, nest)


def _places(nest: Any) -> list[tuple]:
    """The keys that lead to each tensor."""
    if isinstance(nest, dict | list | tuple):
        items = nest.items() if isinstance(nest, dict) else enumerate(nest)
        return [(key, *place) for key, item in items for place in _places(item)]
    return [()] if isinstance(nest, _Place) else []


def _specs(inputs: Mapping[str, Any], examples: list, dynamic_shapes: Mapping[str, Any] | None) -> list[Any]:
    """An example's first axis may have any size. With `dynamic_shapes` or an `InputSpec`, the user chooses."""
    specs: list[Any] = []
    for (name, *keys), example in zip(_places(inputs), examples, strict=True):
        free: Any = [0]
        if dynamic_shapes is not None:
            given = functools.reduce(lambda nest, key: nest and nest[key], keys, dynamic_shapes.get(name)) or {}
            sizes = given.items() if isinstance(given, Mapping) else enumerate(given)
            free = [axis for axis, size in sizes if not isinstance(size, int | None)]
        is_spec = isinstance(example, paddle.static.InputSpec)
        shape = [None if axis in free and not is_spec else size for axis, size in enumerate(example.shape)]
        dtype = example.dtype if is_spec or isinstance(example, paddle.Tensor) else np.dtype(example.dtype).name
        specs.append(paddle.static.InputSpec(shape, dtype, f"input.{len(specs)}"))
    return specs


class _Export(NamedTuple):
    program: Program
    """It takes and returns flat lists of tensors."""
    outputs: Any
    """The nest that the layer returns."""
    drew: list[str]
    """The layers that drew from NumPy or `random`."""
    caveats: list[Caveat]


def layers_of(layer: Any) -> Modules:
    return dict(layer.named_sublayers(include_self=True))


def running_layer(layers: Modules) -> str:
    """The path of the innermost one whose code is running."""
    paths = {id(layer): path for path, layer in layers.items()}
    owners = (id(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((paths[owner] for owner in owners if owner in paths), "")


def _is_bookkeeping(layer: Any, name: str) -> bool:
    """What Paddle itself changes: its own layers and tables, converted code, and weights that a hook computes."""
    is_paddles = type(layer).forward.__module__.startswith("paddle.nn.")
    return is_paddles or is_computed_weight(layer, name) or name in _LAYER_TABLES or callable(vars(layer)[name])


_LAYER_TABLES = frozenset(vars(paddle.nn.Layer()))


def _export(layer: Any, inputs: tuple[tuple, dict], specs: list, train: bool) -> _Export:
    layers = layers_of(layer)
    outputs: list[Any] = []
    drew: list[str] = []
    caveats: list[Caveat] = []
    observing = contextlib.ExitStack()

    @paddle.jit.not_to_static
    def arguments(tensors: Sequence[Any]) -> tuple[tuple, dict]:
        observing.enter_context(noting_host_draws(layers, lambda: drew.append(running_layer(layers))))
        observing.enter_context(noting_python_state(layers, _is_bookkeeping, caveats))
        return _fill(inputs, tensors)

    @paddle.jit.not_to_static
    def results(returned: Any) -> list[Any]:
        observing.close()
        outputs[:], tensors = _flatten([returned])
        return tensors

    class Flat(paddle.nn.Layer):
        def forward(self, tensors: list[Any]) -> list[Any]:
            args, kwargs = arguments(tensors)
            return results(self.layer(*args, **kwargs))

    flat = Flat()
    flat.layer = layer
    # Exporting changes the mode of each layer, and leaves it with converted code.
    with tempfile.TemporaryDirectory() as folder, preserved(layers), observing, paddle.enable_grad():
        # `Layer.train` does not call its children's, so the layer's own must be called.
        for each in (flat, layer):
            each.train() if train else each.eval()
        with safe_export(), keeping_modes():
            paddle.jit.save(flat, f"{folder}/model", input_spec=[specs])
        (path,) = paddle_model.programs_in(Path(folder))
        program = paddle_model.read_program(paddle_model.Files(path))
    names = {tensor.name: name for name, tensor in reversed(layer.state_dict().items())}
    return _Export(dataclasses.replace(program, structured_names=names), outputs[0], drew, caveats)


def _nested(graph: Graph, inputs: Mapping[str, Any], outputs: Any) -> Graph:
    """`graph` with the layer's own arguments, and its own nest of outputs."""
    b, fetched = Builder(), graph.output if isinstance(graph.output, tuple) else (graph.output,)

    def unpack(nest: Any, value: Ref, name: str) -> None:
        if isinstance(nest, _Place):
            b.identity(value, into=f"input.{nest.index}")
        elif isinstance(nest, list | tuple | dict):
            for key in nest if isinstance(nest, dict) else range(len(nest)):
                unpack(nest[key], b.getitem(value, key), name)
        else:
            b.emit("_assert", b.eq(value, nest), f"it was captured with {nest!r} in `{name}`")

    def pack(nest: Any) -> Argument:
        if isinstance(nest, dict):
            return b.dict(tuple((key, pack(item)) for key, item in nest.items()))
        if isinstance(nest, list | tuple):
            return (Items if isinstance(nest, list) else tuple)(map(pack, nest))
        return fetched[nest.index] if isinstance(nest, _Place) else nest

    for name, nest in inputs.items():
        unpack(nest, Ref(name), name)
    b.nodes += graph.nodes
    return b.graph(inputs, pack(outputs))


def _keep_frozen(graph: Graph, layer: Any) -> Graph:
    """A program does not say which batch norms were made with `use_global_stats=True`, but the live layers do."""
    frozen = {part._mean.name for part in layer.sublayers(True) if getattr(part, "_use_global_stats", None)}

    def rule(b: Builder, node: Node) -> Argument:
        if node.op != "batch_norm" or getattr(node.args[3], "name", None) not in frozen:
            return KEEP
        return b.batch_norm(*node.args[:5], False, *node.args[6:], **node.kwargs)

    return rewrite(graph, rule)


def _name_as_state_dict(root: Unit, state: Mapping[str, Any]) -> None:
    """The weights go back to the layer, and not to the program, which the user never sees."""
    names = collections.defaultdict(list)
    for name, parameter in state.items():
        names[parameter.name].append(name)
    for tensor in root.tensors:
        if found := names.pop(tensor.name, None):
            tensor.name, tensor.aliases = found[0], tuple(found[1:])
        else:
            tensor.kind = "constant"
    root.unused = tuple(UnusedTensor.of(name, to_numpy(state[name])) for unused in names.values() for name in unused)
    assert root.source is not None
    root.source = root.source.with_program(records=())


def _with_training(layer: Any, inputs: tuple[tuple, dict], specs: list, evaluated: _Export) -> Unit:
    """Raises `TrainingFailure`."""
    try:
        trained = _export(layer, inputs, specs, train=True)
    except Exception as error:
        raise TrainingFailure(f"Paddle cannot export it ({type(error).__name__})", "") from error
    if drew := [path for path in trained.drew if trained.drew.count(path) > evaluated.drew.count(path)]:
        raise TrainingFailure(HOST_RANDOMNESS, drew[0])
    places = _places(evaluated.outputs), _places(trained.outputs)
    root = convert(evaluated.program, functools.partial(add_training, trained.program, places))
    root.caveats += trained.caveats
    if moving := moving_ranges(trained.program):
        text = "the source updates this quantisation range in training, but the converted model keeps it fixed."
        root.caveats.append(Caveat(moving, text))
    if places[0] != places[1]:
        root.caveats.append(Caveat(("",), OTHER_OUTPUTS))
    return root


def _lost_by_exporting(layer: Any, root: Unit, inputs: tuple[tuple, dict], examples: list) -> Iterator[Caveat]:
    """Paddle's export runs no hooks, and drops writes to buffers."""
    unused = {tensor.spec.name for tensor in root.unused}
    for path, inner in layers_of(layer).items():
        if inner._forward_pre_hooks and unused & {f"{path}.{name}".lstrip(".") for name in inner._parameters}:
            text = (
                "a hook computes its weight, as `spectral_norm` does. The converted model keeps that weight fixed. "
                "Remove the hook before you convert the layer."
            )
            yield Caveat((path,), text)

    if not layer.buffers() or any(isinstance(example, paddle.static.InputSpec) for example in examples):
        return
    twin, random_state = copy.deepcopy(layer), paddle.get_rng_state()
    args, kwargs = _fill(inputs, [paddle.to_tensor(to_numpy(example)) for example in examples])
    with contextlib.suppress(Exception), noting_host_draws(layers_of(twin), lambda: None):  # it was only a trial
        twin.train()
        twin(*args, **kwargs)
    paddle.set_rng_state(random_state)
    after = dict(twin.named_buffers())
    for name, before in layer.named_buffers():
        if name in after and not np.array_equal(to_numpy(before), to_numpy(after[name]), equal_nan=True):
            yield Caveat(
                (name,),
                "the source writes to this buffer in training, but the converted model does not. Update it in your "
                "training step.",
            )


def capture(
    layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any, allow_partial: bool = False
) -> Unit:
    if not isinstance(layer, paddle.nn.Layer):
        raise ConversionError(f"`source` must be a `paddle.nn.Layer`, but is a {type(layer).__name__}.")
    signature = inspect.signature(getattr(layer.forward, "dygraph_function", layer.forward))  # under `to_static`
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ConversionError(f"A live layer needs example inputs that fit `forward{signature}`: {error}.") from None
    nests, examples = _flatten((tuple(args), in_signature_order(signature, kwargs)))
    named = positional_names(signature)
    names = [named[index] if index < len(named) else f"arg_{index}" for index in range(len(args))]
    inputs = dict(zip(names, nests[0], strict=True)) | nests[1]
    specs = _specs(inputs, examples, shapes_by_name(dynamic_shapes, [*names, *kwargs]))

    with CAPTURE_LOCK:
        try:
            evaluated = _export(layer, nests, specs, train=False)
        except ConversionError:
            raise
        except Exception as error:
            raise ConversionError(
                f"Paddle cannot export this {type(layer).__name__}; its own error is above. If it needs a first axis "
                "of a fixed size, pass an `InputSpec` for each input. Otherwise write the model in Flax and fill it "
                "with `load_weights`."
            ) from error
        try:
            if allow_partial and convert(evaluated.program, allow_partial=True).program.left_out:
                raise TrainingFailure("it cannot be captured, since a part of it cannot be converted", "")
            root = _with_training(layer, nests, specs, evaluated)
        except TrainingFailure as failure:
            root = convert(evaluated.program, allow_partial=allow_partial)
            root.methods["forward"] = _keep_frozen(root.methods["forward"], layer)
            root.caveats.append(failure.caveat(tuple(dict.fromkeys([failure.path or "", ""]))))

    root.kind = type(layer).__name__
    root.methods["forward"] = _nested(
        root.methods["forward"], inputs, None if root.program.left_out else evaluated.outputs
    )
    root.caveats += [*evaluated.caveats, *(Caveat((path,), FIXED_DRAW) for path in evaluated.drew)]
    _name_as_state_dict(root, layer.state_dict())
    with CAPTURE_LOCK:
        root.caveats += _lost_by_exporting(layer, root, nests, examples)
    assert root.source is not None
    parameters = positional_parameters(signature, list(inputs))
    root.source = root.source.with_notes(blind_spots="").with_signature(parameters=parameters)
    return root
