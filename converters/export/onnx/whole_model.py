"""The steps of exporting a model."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from flax import nnx

from converters.common.errors import ConversionError, InputError, printable
from converters.export.onnx import checking
from converters.export.onnx.assembling import Options, assemble
from converters.export.onnx.builder import port_dtype
from converters.export.onnx.dynamic import with_dynamic_sizes
from converters.export.onnx.node import WRITE
from converters.export.onnx.replacements import Replacer
from converters.export.onnx.signature import Call, describe_call, describe_outputs, output_arrays
from converters.export.onnx.tracing import Trace, Tracer, equations
from converters.export.replacing import replacing
from converters.model.interface import GraphModule, kind_of
from converters.ops.dtypes import narrow

LARGEST_FILE = 2**31 - 2**27
"""In bytes of weights. Protobuf's limit is 2 GB, and the graph needs room too."""


def export_model(
    model: nnx.Module,
    path: Path,
    args: tuple,
    kwargs: Mapping[str, Any],
    options: Options,
    *,
    dynamic: bool,
    check: bool,
) -> list[str]:
    """Returns each way in which the file holds for fewer inputs than the model."""
    model = nnx.clone(model)
    model.eval()
    call = describe_call(model, args, kwargs)
    tracer, trace = _trace_example(model, call, Replacer(options.max_opset))
    _refuse_state(tracer)

    def trace_in_64_bits() -> list[Any]:
        with jax.enable_x64():
            return tracer.trace({}).jaxpr.out_avals

    outputs = describe_outputs(
        model, call, list(zip(trace.output_keys, trace.jaxpr.out_avals, strict=True)), trace_in_64_bits
    )
    if not outputs:
        raise ConversionError("The model returns no array, so there is nothing to export.")
    name = kind_of(model) if isinstance(model, GraphModule) else type(model).__name__
    write = functools.partial(assemble, name, inputs=call.inputs, outputs=outputs, options=options)
    if dynamic:
        graph, trace, caveats = _assemble_dynamic(tracer, trace, write)
    else:
        graph, caveats = write(trace), []

    with replacing(path, stale=re.escape(f"{path.name}.data")) as partial:
        _save(graph, partial)
        is_rounded = check and _rounds(trace, graph.graph)
        for arrays in _trials(tracer, trace) if check else ():
            inputs = {port.name: x.astype(port_dtype(x.dtype)) for port, x in zip(call.inputs, arrays, strict=True)}
            checking.compare(partial, inputs, _run(nnx.clone(model), call, arrays), is_rounded)
    return caveats


def _trace_example(model: nnx.Module, call: Call, replacer: Replacer) -> tuple[Tracer, Trace]:
    tracer = Tracer(model, call, replacer)
    try:
        return tracer, Trace(*tracer.trace_shapes(tracer.shapes({})), {}, ())
    except InputError:
        raise
    except (ConversionError, jax.errors.JAXTypeError, jax.errors.NonConcreteBooleanIndexError) as error:
        raise ConversionError(f"Only a model that runs under `jit` can be written as ONNX. {error}") from error
    except NotImplementedError as error:
        if WRITE.name not in str(error):
            raise
    # The model applies `vmap` or `grad` to a layer, and ONNX's operators have no rules for those.
    return _trace_example(model, call, Replacer(replacer.max_opset, is_enabled=False))


def _assemble_dynamic(
    tracer: Tracer, fixed: Trace, write: Callable[[Trace], ir.Model]
) -> tuple[ir.Model, Trace, list[str]]:
    trace, caveats = with_dynamic_sizes(tracer, fixed)
    try:
        graph = write(trace)
    except ConversionError:
        # Some operators can be written only for a fixed size. Search again, and this time write each candidate.
        write(fixed)
        trace, caveats = with_dynamic_sizes(tracer, fixed, validate=write)
        graph = write(trace)
    return graph, trace, caveats


def _save(model: ir.Model, path: Path) -> None:
    """Weights that are too large to be inside go into a second file beside it."""
    weights = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    data_name = f"{path.name}.data" if weights > LARGEST_FILE else None
    ir.save(model, path, format="protobuf", external_data=data_name, size_threshold_bytes=1024)


def _run(model: nnx.Module, call: Call, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    @nnx.jit
    def run(model: nnx.Module, *arrays: Any) -> list[jax.Array]:
        args, kwargs = call.arguments(arrays)
        return [array for _, array in output_arrays(model(*args, **kwargs))]

    with jax.default_matmul_precision("highest"):
        return [np.asarray(y) for y in run(model, *(narrow(x, "An example input") for x in arrays))]


def _refuse_state(tracer: Tracer) -> None:
    """A file starts every call from the same state, so a model whose next call would differ cannot be written."""
    if not tracer.assigned:
        return
    model, call = nnx.clone(tracer.model), tracer.call
    first, second = (_run(model, call, call.examples) for _ in range(2))
    if not all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in zip(first, second, strict=True)):
        raise ConversionError(
            printable(
                f"The model keeps state from one call to the next, in {sorted(tracer.assigned)}, and an ONNX file "
                "cannot. Export a module of your own that takes the state as inputs, and returns the new state."
            )
        )


def _rounds(trace: Trace, graph: ir.Graph) -> bool:
    """Whether it rounds its activations, to integers or to half precision. A tiny error can then grow to a step."""
    results = (var.aval for equation in equations(trace.jaxpr.jaxpr) for var in equation.outvars)
    has_half_precision = any(getattr(aval, "dtype", None) in (jnp.float16, jnp.bfloat16) for aval in results)
    return has_half_precision or any(node.op_type in ("QuantizeLinear", "Round") for node in graph.all_nodes())


def _trials(tracer: Tracer, trace: Trace) -> Iterator[list[np.ndarray]]:
    """The examples, and then the same with each dynamic size a step larger where the trace holds for that."""
    examples, sizes = tracer.call.examples, tracer.example_sizes(trace.symbols)
    yield examples
    larger = dict(sizes)
    for name in sizes:
        if all(assumption.holds(larger | {name: sizes[name] + 1}) for assumption in trace.assumptions):
            larger[name] += 1
    if larger != sizes:
        shapes = tracer.shapes({axis: multiple * larger[name] for axis, (name, multiple) in trace.symbols.items()})
        # Repeating the first elements keeps ids and masks valid.
        yield [
            np.asarray(x[np.ix_(*map(np.mod, map(np.arange, shape), x.shape))])
            for x, shape in zip(examples, shapes, strict=True)
        ]
