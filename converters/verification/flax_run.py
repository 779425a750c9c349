"""Runs a copy of a Flax module, whose submodules report what they return."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from converters.common.errors import ConversionError, UnknownSize
from converters.common.frameworks import Framework
from converters.common.trees import nested_map, walk
from converters.formats.arrays import to_numpy
from converters.layers.watching import watch
from converters.layouts.slots import as_pairs
from converters.model.entries import entries
from converters.model.interface import GraphModule, graphs_of
from converters.model.runtime.packing import PACKING
from converters.model.runtime.run import to_arrays
from converters.ops.draws import Kind, Rehearsal
from converters.ops.dtypes import narrow
from converters.verification.results import Draw, Results, as_call, cotangent, is_float, tensors_in, varied
from fusedops.layers import Dropout
from fusedops.ragged import Ragged
from fusedops.stochastic import Stochastic


def _rows(x: Any) -> np.ndarray:
    return np.asarray(x.to_lod()[0] if isinstance(x, Ragged) else x)


def _record_layers(model: nnx.Module, results: Results) -> None:
    def record(path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        returned = call(*args, **kwargs)
        found = results.next_call(path)
        results.only_traced.add(id(found))

        def receive(tensors: list[Any]) -> None:
            results.only_traced.discard(id(found))
            found.extend(map(_rows, tensors))

        with contextlib.suppress(UnknownSize):  # it returns a selection
            jax.debug.callback(receive, list(filter(is_float, tensors_in(to_arrays(returned)))))
        return returned

    # The source knows a shared layer by its first path, so that is written last.
    paths = {}
    for prefix, node in reversed(list(walk(model))):
        paths[id(node)] = prefix.removesuffix("."), node
    for path, node in paths.values():
        # Dropout changes nothing here, and a layer that was made for a function may have taken another's name.
        if isinstance(node, nnx.Module) and callable(node) and node is not model and not isinstance(node, nnx.Dropout):
            watch(node, functools.partial(record, path))


def _admit(value: Any) -> Any:
    return jnp.asarray(narrow(to_numpy(value), "An input")) if hasattr(value, "shape") else value


class _RehearsedStream(Rehearsal):
    """For a module of the user's, which may pass its stream to an operator, or draw from it itself."""

    stream: Any

    def __call__(self) -> Any:
        return self.stream()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _rehearse(model: nnx.Module, results: Results) -> None:
    """Makes each layer note its dropout and leave it out, and each operator note its draws and fix them."""

    def note(path: str, kind: Kind, rate: float | None) -> None:
        results.draws.append(Draw(path, kind, rate))

    def noting(path: str, rates: list[float], is_dropout: bool, watched: Any, /, *args: Any, **kwargs: Any) -> Any:
        results.draws += [Draw(path, "dropout", rate) for rate in rates]
        return args[0] if is_dropout else watched(*args, **kwargs)

    for path, node in {id(node): (prefix.removesuffix("."), node) for prefix, node in walk(model)}.values():
        if isinstance(node, GraphModule):
            vars(node)["rngs"] = Rehearsal(functools.partial(note, path))
        elif isinstance(node, nnx.Dropout | Stochastic) and not node.deterministic:
            rate = node.rate if isinstance(node, nnx.Dropout) else node.dropout_rate
            count = getattr(node, "num_layers", 2) - 1  # a recurrent layer drops between its layers
            if isinstance(node, Stochastic):
                vars(node)["dropout_rate"] = 0.0
            watch(node, functools.partial(noting, path, [rate] * count if rate else [], isinstance(node, nnx.Dropout)))
            if isinstance(node, Dropout):
                vars(node)["draw"] = functools.partial(noting, path, [rate] if rate else [], True, None, None)
        elif _has_own_stream(node):
            stream, vars(node)["rngs"] = node.rngs, _RehearsedStream(functools.partial(note, path))
            node.rngs.stream = stream


def _has_own_stream(node: Any) -> bool:
    is_layer = isinstance(node, nnx.Dropout | Stochastic)
    return isinstance(node, nnx.Module) and not is_layer and isinstance(vars(node).get("rngs"), nnx.RngStream)


def _has_packed_sequences(model: nnx.Module) -> bool:
    graphs = (graph for _, module in nnx.iter_modules(model) for graph in graphs_of(module).values())
    return any(node.op in PACKING for graph in graphs for node in graph.walk())


def run(
    model: nnx.Module, call: Callable[..., Any], inputs: tuple, keywords: tuple[str, ...], theirs: Results, train: bool
) -> Results:
    """Takes gradients if `theirs` has some."""
    attempt = functools.partial(_run, model, call, inputs, keywords, theirs, train)
    with contextlib.suppress(ConversionError):  # a shape depends on the data, or else the error comes again below
        ours = attempt(is_eager=False)
        # Under `jit` a packed sequence keeps its padded length, where the source trims it.
        is_comparable = not _has_packed_sequences(model) or _have_same_shapes(ours, theirs)
        if is_comparable and not ours.only_traced:
            return ours
    return attempt(is_eager=True)


def _have_same_shapes(ours: Results, theirs: Results) -> bool:
    pairs = zip(ours.outputs, theirs.outputs, strict=False)
    return all(own.shape == other.shape for own, other in pairs)


def _run(
    model: nnx.Module, call: Callable[..., Any], inputs: tuple, keywords: tuple[str, ...], theirs: Results, train: bool,
    is_eager: bool,
) -> Results:  # fmt: skip
    results, model, inputs = Results(), nnx.clone(model), nested_map(_admit, inputs)
    model.train() if train else model.eval()
    graph, state = nnx.split(model)
    params, rest = nnx.split_state(state, nnx.Param, ...)

    def loss(params: nnx.State, given: dict[int, Any], rest: nnx.State) -> tuple[Any, tuple]:
        twin = nnx.merge(graph, params, rest, copy=True)
        after = nnx.state(twin, nnx.Not(nnx.RngState))  # its Variables are the twin's own
        _record_layers(twin, results)
        if train:
            _rehearse(twin, results)
        args, kwargs = as_call([given.get(index, x) for index, x in enumerate(inputs)], keywords)
        outputs = tensors_in(call(twin, *args, **kwargs))
        floats = ((index, y) for index, y in enumerate(outputs) if isinstance(y, jax.Array) and is_float(y))
        reals = ((index, as_pairs(y) if jnp.iscomplexobj(y) else y) for index, y in floats)
        return sum(((y * cotangent(index, y.shape)).sum() for index, y in reals), 0.0), (outputs, train and after)

    function = jax.grad(loss, (0, 1), has_aux=True) if theirs.gradients else loss
    with jax.default_matmul_precision("highest"):
        function = function if is_eager else jax.jit(function)
        gradients, (outputs, after) = function(params, {index: inputs[index] for index in varied(inputs)}, rest)
    jax.effects_barrier()
    results.outputs = list(map(_rows, outputs))
    if train and theirs.framework:
        nnx.update(model, after)
        results.state = _as_in_source(model, theirs.framework, nnx.Variable)
    if theirs.gradients and theirs.framework:
        nnx.update(model, gradients[0])
        results.gradients = {f"input {index}": np.asarray(gradient.conj()) for index, gradient in gradients[1].items()}
        results.gradients |= _as_in_source(model, theirs.framework, nnx.Param)
    return results


def _as_in_source(model: nnx.Module, framework: Framework, kind: type) -> dict[str, np.ndarray]:
    return {
        name: entry.join([np.asarray(piece.variable.get_value()) for piece in entry.pieces])
        for name, entry in entries(model, framework).items()
        if entry.spelling is None and all(isinstance(piece.variable, kind) for piece in entry.pieces)
    }
