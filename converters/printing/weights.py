"""The weights file of a written model. Reading it needs none of the code that runs graphs.

Each array has its path as its name. The metadata has what `export_weights` and `add_lora` need to know of the source.
"""

import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx

from converters.common.caveats import listed
from converters.common.errors import ConversionError, ConversionWarning, printable
from converters.common.lazy import LazyArray
from converters.common.processes import gathered_later
from converters.common.trees import walk
from converters.formats import safetensors_file
from converters.formats.blame import blaming
from converters.graph.provenance import TensorSpec, UnusedTensor
from converters.graph.units import Part
from converters.graph.variables import Origin
from converters.layouts.namings import Naming, namings_of, set_namings
from converters.layouts.slots import Layout
from converters.model.interface import set_output_layers, set_unused_tensors, unused_tensors_of
from converters.ops.rounding import WeightRounding

Module = TypeVar("Module", bound=nnx.Module)

WEIGHTS = "weights.safetensors"
_METADATA, _VERSION = "fusedops", 1
_RECORDS = {cls.__name__: cls for cls in (Origin, Layout, Part, Naming, TensorSpec, WeightRounding)}


def _encode(value: Any) -> Any:
    if type(value).__name__ in _RECORDS:
        names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
        return {"type": type(value).__name__, **{name: _encode(getattr(value, name)) for name in names}}
    if isinstance(value, bytes):
        return {"type": "bytes", "hex": value.hex()}
    return list(map(_encode, value)) if isinstance(value, tuple) else value


def _decode(data: Any) -> Any:
    if isinstance(data, dict) and data["type"] == "bytes":
        return bytes.fromhex(data["hex"])
    if isinstance(data, dict):
        return _RECORDS[data["type"]](**{name: _decode(item) for name, item in data.items() if name != "type"})
    return tuple(map(_decode, data)) if isinstance(data, list) else data


def _variables(module: nnx.Module) -> Iterator[tuple[list[str], nnx.Variable]]:
    """Each that holds an array, with all its paths."""
    found: dict[int, tuple[list[str], nnx.Variable]] = {}
    list(walk(module))  # this lends the tied weights, so that a layer that comes before its owner has them too
    for prefix, node in walk(module):
        if isinstance(node, nnx.Variable) and hasattr(node.get_value(), "shape"):
            found.setdefault(id(node), ([], node))[0].append(prefix.removesuffix("."))
    return iter(found.values())


def _is_key(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def contents(
    module: nnx.Module, output_layers: list[str], checksum: str
) -> tuple[dict[str, LazyArray], dict[str, str]]:
    """The tensors and the metadata. `checksum` is that of the source file beside them."""
    tensors: dict[str, LazyArray] = {}
    origins, namings, unused = {}, dict[str, Any](), list[Any]()
    for (path, *_), variable in _variables(module):
        if path in tensors:
            raise ConversionError(printable(f"Two weights have the path {path!r}. Nothing was written."))
        value = variable.get_value()
        tensors[path] = gathered_later(jax.random.key_data(value) if _is_key(value) else value)
        if "origin" in variable.get_metadata():
            origins[path] = _encode(variable.get_metadata()["origin"])
    for prefix, node in walk(module):
        namings |= {prefix: _encode(namings_of(node))} if namings_of(node) else {}
        for tensor in unused_tensors_of(node):
            tensors[f"#{len(unused)}"] = gathered_later(np.frombuffer(tensor.data, np.uint8))
            unused.append([prefix, _encode(tensor.spec), tensor.is_local])
    records = {"origins": origins, "namings": namings, "unused": unused, "output_layers": output_layers}
    return tensors, {_METADATA: json.dumps({"version": _VERSION, "checksum": checksum, **records})}


def records_in(path: Path) -> dict[str, Any] | None:
    """None unless `export_flax` wrote the file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return json.loads((file.metadata() or {})[_METADATA])
    except (OSError, KeyError, ValueError, safetensors.SafetensorError):
        return None


def restore_flax(build: Callable[..., Module], folder: str | os.PathLike[str]) -> Module:
    """Builds a module and gives it the weights that `export_flax` wrote. The `load` of a written model calls this.

    The module is returned in eval mode. Weights that the file has are never initialised.

    Args:
      build: a class or a function, which is called as `build(rngs=...)`.
      folder: the folder from `export_flax`, or a file in it.

    Warns:
      ConversionWarning: if the module has weights that the file lacks, which keep their initial values, or the reverse.

    Raises:
      ConversionError: if a weight has another shape in the file.

    Examples:
      >>> import runpy
      >>> import torch
      >>> model = converters.load_model(torch.jit.script(torch.nn.Sequential(torch.nn.Linear(4, 8))))
      >>> converters.export_flax(model, "written")
      >>> converters.restore_flax(runpy.run_path("written/model.py")["Model"], "written")(np.ones((3, 4))).shape
      (3, 8)
    """
    given = Path(folder).expanduser()
    path = (given.parent if given.is_file() else given) / WEIGHTS
    with blaming(path):
        tensors = dict(safetensors_file.read(path))
        if (records := records_in(path)) is None or records["version"] > _VERSION:
            raise ConversionError("it is not from `export_flax` in this or an earlier version of fusedops")
    module = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    new: dict[str, nnx.Variable] = {}
    for paths, variable in _variables(module):
        if (name := next((name for name in paths if name in tensors), None)) is None:
            new[paths[0]] = variable
            continue
        variable.set_value(_fitted(name, tensors.pop(name), variable.get_value()))
        if name in records["origins"]:
            variable.set_metadata(origin=_decode(records["origins"][name]))
    _initialize(build, new)
    _restore_records(module, records, tensors)

    added = [f"`{name}`" for name, variable in new.items() if not isinstance(variable, nnx.RngState)]
    dropped = [f"`{name}`" for name in tensors if name in records["origins"]]
    for found, message in (
        (added, "has no {}, which is initialised afresh"),
        (dropped, "has {}, which the model lacks"),
    ):
        if found:
            warnings.warn(printable(f"{path} {message.format(listed(found))}."), ConversionWarning, stacklevel=3)
    module.eval()
    return module


def _fitted(name: str, tensor: np.ndarray, abstract: Any) -> jax.Array:
    if _is_key(abstract):
        return jax.random.wrap_key_data(jnp.array(tensor))
    if tensor.shape != abstract.shape:
        raise ConversionError(
            printable(f"`{name}` has the shape {abstract.shape} in the model, but {tensor.shape} in its weights. ")
            + "To start it afresh, give its layer another name."
        )
    return jnp.array(tensor, abstract.dtype)


def _initialize(build: Callable[..., nnx.Module], variables: dict[str, nnx.Variable]) -> None:
    @jax.jit  # which leaves out all the other weights
    def initial_values() -> dict[str, jax.Array]:
        built = _variables(build(rngs=nnx.Rngs(0)))
        return {paths[0]: variable.get_value() for paths, variable in built if paths[0] in variables}

    for name, value in initial_values().items() if variables else ():
        variables[name].set_value(value)


def _restore_records(module: nnx.Module, records: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
    modules = {prefix: node for prefix, node in walk(module) if isinstance(node, nnx.Module)}
    for prefix in records["namings"].keys() & modules.keys():
        set_namings(modules[prefix], _decode(records["namings"][prefix]))
    for position, (prefix, spec, is_local) in enumerate(records["unused"]):
        # A module that does nothing is not written, so the nearest one around it keeps its tensors.
        holder = max((start for start in modules if prefix.startswith(start)), key=len)
        spec = _decode(spec)
        spec = spec._replace(name=prefix.removeprefix(holder) * is_local + spec.name)
        tensor = UnusedTensor(spec, tensors[f"#{position}"].tobytes(), is_local)
        set_unused_tensors(modules[holder], (*unused_tensors_of(modules[holder]), tensor))
    set_output_layers(module, tuple(records["output_layers"]))
