"""Fills a module that the user wrote from a checkpoint."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from converters.common.errors import ConversionError
from converters.common.frameworks import Framework
from converters.formats.checkpoint import Checkpoint
from converters.graph.provenance import LoadRecord
from converters.layouts import is_abstract
from converters.loading.weights.conventions import cautions
from converters.loading.weights.matching import Match, match
from converters.loading.weights.naming import Rename
from converters.loading.weights.report import LoadReport
from converters.loading.weights.sources import Source, as_checkpoint
from converters.model.entries import replace_unused_tensors
from converters.model.interface import load_record_of, set_load_record
from fusedops.checks import check_choice


def load_weights(
    module: nnx.Module,
    source: Source,
    *,
    prefix: str | None = None,
    rename: Rename | None = None,
    framework: Framework | None = None,
    strict: bool = True,
) -> LoadReport:
    """Loads PyTorch or Paddle weights into a Flax module that you wrote, or into a converted one, in place.

    The module must have the same attribute names as the source. The tensors are transposed and split as Flax's layers
    need. Each Variable keeps its dtype and its sharding. The module's mode does not change, so call `eval()` before you
    compare outputs.

    Args:
      module: the module to fill. It may come from `nnx.eval_shape`.
      source: a path that `read_checkpoint` can read, or a state dict of NumPy, PyTorch or Paddle tensors.
      prefix: loads only the tensors under this path. You can leave out wrappers such as `state_dict.` and `module.`.
      rename: changes the source's names, after the prefix is removed. Pass a function, or a dict such as
        `{"downsample.0": "shortcut"}`, whose keys are replaced wherever they occur between dots. If the new name is
        None, the tensor is skipped.
      framework: "torch" or "paddle". By default it is inferred from the file, or else from the names and shapes.
      strict: if False, loads the tensors that fit and reports the others, instead of raising an error.

    Returns:
      A report with the attributes `loaded`, `missing`, `unused`, `misshapen` and `notes`.

    Raises:
      ConversionError: if `strict` is True and a tensor is missing, unused or of the wrong shape. The module is then
        unchanged.

    Examples:
      >>> state_dict = {"weight": np.ones((2, 4), np.float32), "bias": np.zeros(2, np.float32)}
      >>> layer = nnx.eval_shape(lambda: nnx.Linear(4, 2, rngs=nnx.Rngs(0)))
      >>> converters.load_weights(layer, state_dict, framework="torch").loaded
      ['weight', 'bias']
    """
    check_choice("framework", framework, (None, "torch", "paddle"))
    if not isinstance(module, nnx.Module):
        raise TypeError(f"`module` must be an nnx.Module, but is a {type(module).__name__}.")
    checkpoint = as_checkpoint(source)
    if stated := framework or checkpoint.framework:
        result = match(module, checkpoint, stated, prefix, rename)
    else:
        result = _match_either(module, checkpoint, prefix, rename)
    report = result.report
    if strict and not report.ok:
        headline = f"The source, read as {report.framework} weights, does not fit the module. Nothing was loaded."
        ways_out = "Change the module, pass `prefix` or `rename`, or pass strict=False to load what fits."
        raise ConversionError("\n".join([headline, *report.details(), ways_out]))

    # Everything that can fail, such as placing an array, comes before the first change.
    for variable, array in [(variable, _place(value, variable)) for variable, value in result.values.values()]:
        variable.set_value(array)
    for layer, bias in result.new_biases:
        if id(bias) in result.values:
            layer.bias, layer.use_bias = bias, True
    replace_unused_tensors(module, result.kept_aside)
    _remember(module, result.record())
    _seed_abstract_streams(module)
    if any(is_abstract(variable) for variable in _variables(module)):
        report.notes.append(
            "The layers that were not loaded are still abstract, and have no weights. Replace them before you call "
            "the module."
        )
    report.notes += cautions(module, report.framework)
    return report


def _match_either(module: nnx.Module, checkpoint: Checkpoint, prefix: str | None, rename: Rename | None) -> Match:
    """The better fit, for a source that does not say where it is from."""
    torch, paddle = (match(module, checkpoint, framework, prefix, rename) for framework in ("torch", "paddle"))
    if len(paddle.values) != len(torch.values):
        return paddle if len(paddle.values) > len(torch.values) else torch
    others = {key: value for key, (_, value) in paddle.values.items()}
    if any(key in others and value.strides != others[key].strides for key, (_, value) in torch.values.items()):
        warnings.warn(
            "The checkpoint fits both PyTorch's and Paddle's layout, which differ in that linear weights are "
            "transposed. It was read as PyTorch's. Pass `framework` to be sure.",
            stacklevel=3,
        )
    return torch


def _remember(module: nnx.Module, record: LoadRecord) -> None:
    """A module may be filled from several sources, a part from each."""
    if (before := load_record_of(module)) and before.framework == record.framework:
        filled = {slot for slot, *_ in record.slots}
        kept = tuple(entry for entry in before.slots if entry[0] not in filled)
        record = LoadRecord(record.framework, kept + record.slots, record.unused)
    set_load_record(module, record)


def _place(value: np.ndarray, variable: nnx.Variable) -> jax.Array:
    """A copy of `value` with the dtype of `variable`, on its devices."""
    old = variable.get_value()
    value = np.array(value, jnp.result_type(old), order="C")  # a CPU array would otherwise share the source's memory
    sharding = getattr(old, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and isinstance(sharding.mesh, jax.sharding.AbstractMesh):
        return jax.device_put(value, None if sharding.mesh.empty else sharding.spec)
    return jax.device_put(value, sharding if is_abstract(variable) or getattr(old, "committed", False) else None)


def _variables(module: nnx.Module) -> list[nnx.Variable]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Variable)]


def _seed_abstract_streams(module: nnx.Module) -> None:
    """No checkpoint holds the random streams of a module from `nnx.eval_shape`. Each gets a fixed key of its own."""
    for index, variable in enumerate(_variables(module)):
        if isinstance(variable, nnx.RngState) and is_abstract(variable):
            old = variable.get_value()
            is_key = isinstance(variable, nnx.RngKey)
            variable.set_value(jax.random.split(jax.random.key(index), old.shape) if is_key else jnp.zeros_like(old))
