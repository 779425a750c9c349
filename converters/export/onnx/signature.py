"""The names, order and dtypes of a file's inputs and outputs."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from converters.common.errors import ConversionError
from converters.common.frameworks import framework_of
from converters.common.trees import nested_map
from converters.formats.arrays import to_numpy
from converters.graph.nodes import stem
from converters.model.interface import GraphModule, graphs_of, source_of
from fusedops.ragged import Ragged


class Port(NamedTuple):
    """An input or an output of the file."""

    name: str
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Call:
    """A call of a model with the example inputs, whose arrays are the file's inputs."""

    args: tuple
    kwargs: dict[str, Any]
    inputs: list[Port]
    examples: list[np.ndarray]
    batches: dict[int, int]
    """For the input with the values of a `Ragged`, the one with its lengths."""

    def arguments(self, arrays: Sequence[Any]) -> tuple[tuple, dict[str, Any]]:
        """`args` and `kwargs` with other arrays in the places of the examples."""
        remaining = iter(arrays)

        def replace(leaf: Any) -> Any:
            if isinstance(leaf, Ragged):
                return Ragged(next(remaining), next(remaining))
            return next(remaining) if _is_array(leaf) else leaf

        return nested_map(replace, (self.args, self.kwargs))


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | jax.Array) or (framework_of(value) is not None and hasattr(value, "shape"))


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """In the order of `nested_map`. A key or a position is appended to the name."""
    if isinstance(value, Mapping):
        children = list(value.items())
    elif isinstance(value, list | tuple):
        children = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    else:
        yield name, value
        return
    for key, child in children:
        yield from _leaves(child, f"{name}.{key}" if name else str(key))


def _parameters(model: Any) -> list[str]:
    """The names of the inputs that can be passed by position."""
    if isinstance(model, GraphModule):
        source = source_of(model)
        graph = next((graph for name, graph in graphs_of(model).items() if name.startswith("forward")), None)
        if source and source.signature.parameters:
            return list(source.signature.parameters)
        return list(graph.inputs if graph else ())
    parameters = inspect.signature(model).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _is_converted(model: nnx.Module) -> bool:
    return any(isinstance(module, GraphModule) for _, module in nnx.iter_modules(model))


def _input_dtype(example: Any, recorded: str | None, is_converted: bool) -> np.dtype:
    if recorded:
        return jnp.dtype(recorded)
    dtype = example.dtype if isinstance(example, jax.Array) else to_numpy(example).dtype
    if isinstance(example, jax.Array) and dtype == np.int32 and is_converted and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return np.dtype(np.int64)  # JAX has narrowed it
    return jax.dtypes.canonicalize_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype


def describe_call(model: nnx.Module, args: tuple, kwargs: Mapping[str, Any]) -> Call:
    parameters = _parameters(model)
    # Inputs by name come in the source's order too.
    order = [name for name in parameters if name in kwargs] + [name for name in kwargs if name not in parameters]
    args, kwargs = nested_map(_with_dicts, (args, {name: kwargs[name] for name in order}))
    names = [*parameters, *(f"input_{index}" for index in range(len(parameters), len(args)))][: len(args)]
    source, is_converted = source_of(model), _is_converted(model)
    recorded = {spec.name: spec.dtype for spec in source.signature.inputs} if source else {}

    inputs, examples, batches = [], [], {}
    for name, leaf in _leaves(dict(zip(map(stem, names), args, strict=True)) | kwargs, ""):
        array = leaf.values if isinstance(leaf, Ragged) else leaf
        if not _is_array(array):
            continue
        is_whole_mask = name.endswith("attention_mask") and array.ndim == 4  # the recorded one marks the padding
        inputs.append(Port(name, _input_dtype(array, None if is_whole_mask else recorded.get(name), is_converted)))
        examples.append(to_numpy(array).astype(inputs[-1].dtype))
        if isinstance(leaf, Ragged):
            batches[len(inputs) - 1] = len(inputs)
            inputs.append(Port(f"{name}_lengths", np.dtype(np.int32)))
            examples.append(np.asarray(leaf.lengths))
    if not inputs:
        raise ConversionError("The example inputs hold no array. Pass NumPy or JAX arrays, or a `Ragged`.")
    return Call(args, kwargs, inputs, examples, batches)


def _with_dicts(value: Any) -> Any:
    """A mapping that is no dict, such as a tokenizer's result, as one."""
    return dict(value) if isinstance(value, Mapping) else value


def output_arrays(result: Any) -> list[tuple[str, Any]]:
    """The arrays in a model's result, each with the keys that lead to it."""
    arrays = []
    for name, leaf in _leaves(result, ""):
        if isinstance(leaf, Ragged):
            arrays += [(name, leaf.values), (f"{name}_lengths", leaf.lengths)]
        else:  # perhaps a pytree of the user's own, or None
            for path, array in jax.tree.leaves_with_path(leaf):
                inner = jax.tree_util.keystr(path, simple=True, separator=".")
                if not isinstance(array, str):
                    arrays.append((".".join(filter(None, (name, inner))), jnp.asarray(array)))
    return arrays


def _output_name(keys: str, recorded: Sequence[str]) -> str:
    """`keys` is empty for a single array, and starts with a number for one in a tuple."""
    position = keys.removesuffix("_lengths")
    suffix = keys[len(position) :]
    if recorded and (position or "0").isdecimal() and int(position or 0) < len(recorded):
        return recorded[int(position or 0)] + suffix
    if not position:
        return f"output{suffix}"
    return f"output_{keys}" if position[0].isdecimal() else keys


def describe_outputs(
    model: nnx.Module, call: Call, outputs: Sequence[tuple[str, Any]], trace_in_64_bits: Callable[[], Sequence[Any]]
) -> list[Port]:
    """`outputs` has the keys and the type of each array. An output may not have the name of an input."""
    source = source_of(model)
    dtypes = [aval.dtype for _, aval in outputs]
    if np.int32 in dtypes and (_is_converted(model) or any(port.dtype == np.int64 for port in call.inputs)):
        # JAX has narrowed the source's int64 to int32. With 64 bits, the model tells the two apart.
        wide = [np.dtype(np.int64)] * len(dtypes)
        with contextlib.suppress(TypeError, ValueError, ConversionError):
            wide = [aval.dtype for aval in trace_in_64_bits()]
        dtypes = [new if old == np.int32 else old for old, new in zip(dtypes, wide, strict=True)]

    if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in (*dtypes, *(port.dtype for port in call.inputs))):
        raise ConversionError("An input or an output of an ONNX file cannot be complex. Use its two real parts.")

    ports, taken = [], {port.name for port in call.inputs}
    for (keys, _), dtype in zip(outputs, dtypes, strict=True):
        name = _output_name(keys, source.signature.outputs if source else ())
        while name in taken:
            name += "_out"
        taken.add(name)
        ports.append(Port(name, dtype))
    return ports
