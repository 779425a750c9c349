"""Finds out from its example inputs whether a model needs 64 bits, which JAX has only with `jax_enable_x64`.

`jit` narrows its arguments in silence before the model sees them, so loading is the only time to refuse such inputs.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from converters.assembly.dtypes import refuse_float64
from converters.common.errors import printable
from converters.common.frameworks import framework_of
from converters.common.trees import nested_items, nested_map
from converters.formats.arrays import to_numpy
from converters.frontends.observing import CAPTURE_LOCK
from converters.frontends.signatures import Inputs
from converters.graph.nodes import leaves
from converters.graph.provenance import TensorSpec
from converters.model.interface import GraphModule, graphs_of, set_source, source_of
from converters.model.runtime.meshes import at_trace_time
from converters.ops.dtypes import IntegerOverflow, has_64_bits, narrow

_WIDE_FLOATS = (np.float64, np.complex128)
_NOTICEABLE = 1e-4
"""A relative change that is more than rounding."""


class Example(NamedTuple):
    args: tuple = ()
    kwargs: dict[str, Any] = {}  # noqa: RUF012
    is_from_file: bool = False
    """A file's arrays have the dtypes that the source took. A user's NumPy array may be float64 only by default."""

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Each with a name for errors."""
        for keys, value in nested_items(dict(enumerate(self.args)) | self.kwargs):
            if isinstance(value, np.ndarray | jax.Array) or (framework_of(value) and hasattr(value, "numpy")):
                yield printable(f"The example input `{'.'.join(map(str, keys))}`"), value

    def map(self, change: Callable[[Any], Any]) -> "Example":
        return self._replace(args=nested_map(change, self.args), kwargs=nested_map(change, self.kwargs))

    def taken_by(self, module: Any) -> Inputs:
        return Inputs(*self.map(functools.partial(in_dtype_of, module))[:2])


def example_of_recording(source: Any) -> Example:
    """What a live trace or an `ExportedProgram` was recorded with. It is empty for any other source."""
    if framework_of(source) == "torch":
        import torch

        if isinstance(source, torch.export.ExportedProgram) and source.example_inputs:
            return Example(*source.example_inputs)
        if isinstance(source, torch.jit.ScriptModule):
            return Example(tuple(dict(source._c._retrieve_traced_inputs().items()).get("forward", ())))
    return Example()


def in_dtype_of(module: Any, value: Any) -> Any:
    """NumPy's float64 as a live module takes it: as float32, unless the module's weights are all float64."""
    is_module = framework_of(module) is not None and callable(module) and hasattr(module, "parameters")
    if not (is_module and isinstance(value, np.ndarray) and value.dtype == np.float64):
        return value
    dtypes = {str(weight.dtype).lower() for weight in module.parameters()}
    if not (dtypes and all(name.endswith(("float64", "complex128")) for name in dtypes)):
        return value.astype(np.float32)
    if framework_of(module) == "paddle":
        import paddle

        return paddle.to_tensor(value)
    import torch

    return torch.tensor(value, device=next(module.parameters()).device)


def check_example(model: GraphModule, example: Example, may_round: bool, runs_model: bool) -> None:
    """Raises a `ConversionError` if the example needs 64 bits that JAX does not have.

    Args:
      model: in eval mode. It is not changed.
      example: what it was recorded with.
      may_round: whether the user has accepted float32 in place of float64.
      runs_model: whether to also look at the integers that the model computes from the example.
    """
    if has_64_bits():
        return
    arrays = [_as_array(tensor) for _, tensor in example.tensors()]
    for (what, tensor), array in zip(example.tensors(), arrays, strict=True):
        if array.dtype.kind in "iu":
            narrow(array, what)
        elif array.dtype in _WIDE_FLOATS and not may_round:
            is_by_default = isinstance(tensor, np.ndarray) and not example.is_from_file
            if not is_by_default or (_loses_digits(array) and _changes_when_rounded(model, example)):
                refuse_float64(what)
    kinds = {array.dtype.kind for array in arrays if array.size}
    if runs_model and kinds and ("i" in kinds or _casts_to_int64(model)):
        _check_integers(model, example)


def declare_int32_inputs(model: GraphModule, example: Example) -> None:
    """Arithmetic on int32 wraps around in the source. Only its example tells which inputs of a trace are such."""
    source, graph = source_of(model), graphs_of(model).get("forward")
    if source is None or source.signature.inputs or graph is None:
        return
    given = zip(graph.inputs, example.args, strict=False)
    arrays = {name: _as_array(x) for name, x in given if isinstance(x, np.ndarray) or framework_of(x)}
    specs = (TensorSpec(name, "int32", (-1,) * x.ndim) for name, x in arrays.items() if x.dtype == np.int32)
    set_source(model, source.with_signature(inputs=tuple(specs)))


def _as_array(tensor: Any) -> np.ndarray:
    """A tensor without values, such as one on the meta device, counts as empty."""
    try:
        return to_numpy(tensor)
    except (RuntimeError, TypeError, KeyError):
        return np.zeros(0, np.float32)


def _loses_digits(array: np.ndarray) -> bool:
    """Whether float32 is coarse for these values, as for times that are seconds apart and decades from zero."""
    values = array[np.isfinite(array)].real
    with np.errstate(over="ignore"):
        error = np.abs(values - values.astype(np.float32)).max(initial=0)
    spread = np.ptp(values) if values.size else 0
    return bool(error > _NOTICEABLE * min(spread or 1, 1))


def _changes_when_rounded(model: GraphModule, example: Example) -> bool:
    def rounded(value: Any) -> Any:
        is_wide = isinstance(value, np.ndarray) and value.dtype == np.float64
        return value.astype(np.float32).astype(np.float64) if is_wide else value

    with _as_a_trial(), jax.enable_x64():
        exact, coarse = (nnx.clone(model)(*x.args, **x.kwargs) for x in (example, example.map(rounded)))
        pairs = zip(jax.tree.leaves(exact), jax.tree.leaves(coarse), strict=True)
        return not all(np.allclose(a, b, 0, _NOTICEABLE * np.abs(a).max(initial=0), equal_nan=True) for a, b in pairs)
    return False


def _casts_to_int64(model: GraphModule) -> bool:
    graphs = (graph for _, module in nnx.iter_modules(model) for graph in graphs_of(module).values())
    casts = (node for graph in graphs for node in graph.walk() if node.op in ("to", "_to_copy"))
    return any(leaf in (4, "int64") for node in casts for leaf in leaves(node))


def _check_integers(model: GraphModule, example: Example) -> None:
    """Only what follows from the inputs alone is computed. The weights stay abstract, so the layers cost nothing."""
    graphdef, state = nnx.split(model)
    weights, rest = nnx.split_state(state, nnx.Param, ...)

    def run(weights: nnx.State) -> None:
        twin = nnx.merge(graphdef, weights, rest, copy=True)
        with at_trace_time():
            twin(*example.args, **example.kwargs)

    with _as_a_trial():
        jax.eval_shape(run, weights)


@contextlib.contextmanager
def _as_a_trial() -> Iterator[None]:
    """Lets only an overflow through. The model may fail in other ways here, and still work for its user."""
    try:
        with CAPTURE_LOCK, warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        if isinstance(error, IntegerOverflow) or isinstance(error.__cause__, IntegerOverflow):
            raise
