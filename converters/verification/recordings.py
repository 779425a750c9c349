"""Inputs and results in an `.npz`: `in.<name>`, `in.<name>.lod`, `out.<index>` and `layer.<path>`."""

import warnings
from collections.abc import Collection, Mapping

import numpy as np
from flax import nnx

from converters.common.errors import ConversionError, InputError, closest_names, printable
from converters.common.trees import walk
from converters.model.interface import graphs_of, source_of
from converters.model.module import Model
from converters.verification.results import Results
from fusedops.ragged import Ragged

Arrays = Mapping[str, np.ndarray]


def _below(arrays: Arrays, prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def inputs(arrays: Arrays, model: nnx.Module, given: Collection[str] = ()) -> tuple:
    """Those that are not `given`: in the model's order if they have its names, and otherwise in the file's."""
    found = _below(arrays, "in.")
    names = [name for name in found if name not in given and not (name.endswith(".lod") and name[:-4] in found)]
    if not names and not given:
        raise ConversionError(printable(f"No inputs are named `in.<name>` among {list(arrays)[:10]}."))
    order = graphs_of(model)["forward"].inputs if isinstance(model, Model) else ()
    names = sorted(names, key=order.index) if set(names) <= set(order) else names
    return tuple(Ragged.from_lod(found[n], found[f"{n}.lod"]) if f"{n}.lod" in found else found[n] for n in names)


def results(arrays: Arrays) -> Results:
    outputs, found = _below(arrays, "out."), Results()
    while str(len(found.outputs)) in outputs:
        found.outputs.append(outputs[str(len(found.outputs))])
    if not found.outputs:
        raise ConversionError(printable(f"The recording has no `out.0` among {list(arrays)[:10]}."))
    for path, array in _below(arrays, "layer.").items():
        found.add_call(path, array)
    return found


def check_paths(recorded: Results, ours: Results, model: nnx.Module) -> None:
    """Refuses a path that the source cannot have had, and warns of a layer that the Flax module gives no result for."""
    source = source_of(model)
    known = {prefix.removesuffix(".") for prefix, node in walk(model) if isinstance(node, nnx.Module)}
    known |= {path for path, _ in ours.layers} | set(dict(source.ranges.names) if source else ())
    paths = [path for path, _ in recorded.layers]
    if unknown := [path for path in paths if path not in known]:
        close = closest_names(unknown[0], known)
        raise InputError(
            printable(f"The recording has `layer.{unknown[0]}`, which is not a layer. The model has {close}.")
        )
    if unchecked := [path for path in paths if not (ours.layers.get((path, 1)) and recorded.layers[path, 1])]:
        message = (
            f"The recorded layers {unchecked} were not compared. Each has been fused into another layer, is not called "
            "in eval mode, or gives no floating-point result."
        )
        warnings.warn(printable(message), stacklevel=3)
