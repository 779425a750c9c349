"""`restore_checkpoint`."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path as FilePath
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from converters.common.errors import ConversionError, ConversionWarning, printable
from converters.common.trees import Path
from converters.formats.blame import blaming
from converters.graph.variables import Buffer, origin_of
from converters.layouts.slots import as_pairs
from converters.model.interface import source_of
from converters.saving.migrations.old_paths import Place, find_places
from converters.saving.migrations.streams import unrelated_key

_GRADIENTS, _SQUARES = ("mu", "trace", "acc_grads"), ("nu", "sum_of_squares")
"""What optax calls its sums of gradients, and those of their squares."""

_MOST_NAMED = 12


def restore_checkpoint(target: Any, path: str | os.PathLike[str], *, strict: bool = True) -> None:
    """Restores an Orbax checkpoint of `nnx.state(target)` in place, whichever version of fusedops it was made with.

    Some weights have other paths or layouts than they had in earlier versions. Each is found by following the model's
    code, and the optimizer's moments move with it. The whole checkpoint is read into the host's memory.

    Args:
      target: what the checkpoint was made of, such as `(model, optimizer)` or a model alone. Build it as you did then,
        with the same adapters, replaced layers and optimizer.
      path: the folder that Orbax's `StandardCheckpointer` wrote.
      strict: if False, what fits is restored, and a warning names the rest.

    Raises:
      ConversionError: if the checkpoint lacks something that `target` has, or the reverse. Nothing is then changed.

    Examples:
      >>> import os, optax, orbax.checkpoint
      >>> model = nnx.Linear(4, 8, rngs=nnx.Rngs(0))
      >>> optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
      >>> with orbax.checkpoint.StandardCheckpointer() as checkpointer:
      ...     checkpointer.save(os.path.abspath("step-0"), nnx.state((model, optimizer)))
      >>> converters.restore_checkpoint((model, optimizer), "step-0")
    """
    folder = FilePath(path).expanduser().resolve()
    with blaming(folder):
        stored = _read(folder)
    state = nnx.state(target)
    restoration = _Restoration(target, stored)
    restored = jax.tree.map_with_path(restoration.restore, state, is_leaf=lambda node: isinstance(node, nnx.Variable))

    if problems := restoration.problems():
        if strict:
            raise ConversionError(
                f"{printable(f'The checkpoint {folder} does not fit. Nothing was restored.')}\n{problems}\nBuild the "
                "model and the optimizer as you did when you saved it, or pass strict=False to restore what fits."
            )
        warnings.warn(f"Only a part of the checkpoint was restored.\n{problems}", ConversionWarning, stacklevel=2)
    if restoration.has_split_squares:
        message = (
            "The optimizer had one second moment for each complex number, and now has one for each of its two parts. "
            "Each part gets half of it. The first moments are conjugated, so that they lead down the loss."
        )
        warnings.warn(message, ConversionWarning, stacklevel=2)
    nnx.update(target, restored)


def _read(folder: FilePath) -> dict[Path, Any]:
    """As NumPy arrays, so that it does not matter which devices wrote them."""
    import orbax.checkpoint as ocp  # type: ignore[import-untyped]

    if not (folder / "_METADATA").is_file():
        raise ConversionError("it is no Orbax checkpoint. In the folder of a `CheckpointManager`, name `STEP/default`")
    with ocp.PyTreeCheckpointer() as checkpointer:
        tree = checkpointer.metadata(folder).item_metadata.tree
        how = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        leaves = jax.tree.leaves_with_path(checkpointer.restore(folder, restore_args=how))
    return {_as_path(keys): leaf for keys, leaf in leaves}


def _as_path(keys: Sequence[Any]) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _models(node: Any, path: Path = ()) -> Iterator[tuple[Path, nnx.Module]]:
    if isinstance(node, nnx.Module):
        yield path, node
    elif isinstance(node, Mapping | list | tuple):
        for name, item in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _models(item, (*path, str(name)))


class _Weight(NamedTuple):
    """A Variable of a model. An optimizer keeps its moments at paths that end as the Variable's does."""

    variable: nnx.Variable
    place: Place | None
    """From the module that those ends start at."""


class _Restoration:
    def __init__(self, target: Any, stored: dict[Path, Any]) -> None:
        self._stored, self._left_over = stored, set(stored)
        self._missing: list[str] = []
        self._misshapen: list[str] = []
        self._unused: set[Path] = set()
        self._own: dict[Path, tuple[Path, _Weight]] = {}
        """By its whole path, each Variable of a model, with the path of that model."""
        self._by_end: dict[Path, list[_Weight]] = {}
        self._buffers: list[Any] = []
        self.has_split_squares = False
        for start, model in _models(target):
            self._survey(start, model, is_outermost=True)

    def _survey(self, start: Path, model: nnx.Module, is_outermost: bool) -> None:
        below = [path[len(start) : -1] for path in self._stored if path[: len(start)] == start]
        places, unused = find_places(model, below)
        self._unused |= unused
        for keys, node in nnx.iter_graph(model):
            path = tuple(map(str, keys))
            if path and is_outermost and source_of(node):  # a module of the user's may also hold the optimizer
                self._survey(start + path, node, is_outermost=False)
        for keys, variable in nnx.to_flat_state(nnx.state(model, nnx.Variable)):
            path, weight = tuple(map(str, keys)), _Weight(variable, places.get(id(variable)))
            if not isinstance(variable, nnx.OptState):
                self._own.setdefault(start + path, (start, weight))
            if isinstance(variable, nnx.Param):
                self._by_end.setdefault(path, []).append(weight)

    def restore(self, keys: Sequence[Any], node: Any) -> Any:
        """A new Variable with the stored value, or `node` itself if there is none."""
        path = _as_path(keys)
        if not isinstance(node, nnx.Variable) or not hasattr(node.get_value(), "shape"):
            return jax.tree.map_with_path(lambda more, leaf: self._plain(path + _as_path(more), leaf), node)
        if isinstance(node, Buffer):
            self._buffers.append(node.get_value())
            if _is_inline_constant(path):
                return node
        for start, weight in self._weights_for(path):
            paths = [(*start, *old, "value") for old in weight.place.paths] if weight.place else []
            if paths and all(old in self._stored for old in paths):
                return node.replace(value=self._moved(path, node.get_value(), paths, start, weight))
        if path not in self._own and (*path, "value") in self._stored and not any(self._weights_for(path)):
            return node.replace(value=self._plain((*path, "value"), node.get_value()))
        return self._without_stored_value(path, node)

    def _weights_for(self, path: Path) -> Iterator[tuple[Path, _Weight]]:
        """The model's Variable at this path, or those that an optimizer may keep a moment of here."""
        if path in self._own:
            yield self._own[path]
            return
        for cut in range(1, len(path)):
            yield from ((path[:cut], weight) for weight in self._by_end.get(path[cut:], ()))

    def _without_stored_value(self, path: Path, variable: nnx.Variable) -> nnx.Variable:
        """Streams and counters that earlier releases lacked start afresh. A buffer keeps its source's value."""
        value = variable.get_value()
        if isinstance(variable, nnx.RngKey) and isinstance(value, jax.Array):
            return variable.replace(value=unrelated_key(value))  # a restored stream may have had this very key
        is_counter = isinstance(variable, nnx.BatchStat) and jnp.issubdtype(value.dtype, jnp.integer)
        if not (is_counter or isinstance(variable, nnx.RngState | Buffer)):
            self._missing.append(".".join(path))
        return variable

    def _plain(self, path: Path, leaf: Any) -> Any:
        if path not in self._stored:
            self._missing.append(".".join(path))
            return leaf
        self._left_over.remove(path)
        return self._like(path, leaf, self._stored[path])

    def _moved(self, path: Path, leaf: Any, paths: list[Path], start: Path, weight: _Weight) -> Any:
        assert weight.place is not None
        self._left_over.difference_update(paths)
        arrays, origin = [self._stored[old] for old in paths], origin_of(weight.variable)
        needs_pairs = origin is not None and origin.layout.is_complex and np.ndim(arrays[0]) == len(leaf.shape) - 1
        if len(arrays) == 1 and weight.place.rearrange is None and not needs_pairs:
            return self._like(path, leaf, arrays[0])
        if leaf.shape != weight.variable.shape:
            self._misshapen.append(f"{'.'.join(path)}: it is not shaped as its weight, whose layout has changed")
            return leaf
        try:
            array = np.concatenate(arrays, -1) if len(arrays) > 1 else arrays[0]
            array = weight.place.rearrange(array) if weight.place.rearrange else array
        except ValueError:
            array = arrays[0]  # its shape is reported below
        if needs_pairs and (array := self._as_pairs(path, start, array)) is None:
            return leaf
        return self._like(path, leaf, array)

    def _as_pairs(self, path: Path, start: Path, array: np.ndarray) -> np.ndarray | None:
        if path in self._own:
            return as_pairs(array)
        if start[-1] in _GRADIENTS:
            return as_pairs(array.conj())  # JAX's gradient for a complex number is the conjugate of that for the pair
        if start[-1] in _SQUARES:
            self.has_split_squares = True
            return np.stack([array.real / 2] * 2, axis=-1)
        self._misshapen.append(f"{'.'.join(path)}: it was complex, and its meaning for a pair of reals is not known")
        return None

    def _like(self, path: Path, leaf: Any, array: Any) -> Any:
        """`array` with the dtype and on the devices of `leaf`."""
        if not hasattr(leaf, "shape"):
            return type(leaf)(array)
        if _is_key(leaf) and not _is_key(array):
            array = jax.random.wrap_key_data(
                array, impl=jax.random.key_impl(leaf) if isinstance(leaf, jax.Array) else None
            )
        if np.shape(array) != leaf.shape:
            self._misshapen.append(f"{'.'.join(path)}: it has shape {leaf.shape}, but was saved as {np.shape(array)}")
            return leaf
        array = array if _is_key(leaf) else np.asarray(array, leaf.dtype, order="C")
        return jax.device_put(array, getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None)

    def problems(self) -> str:
        left_over = sorted(".".join(path[:-1]) for path in self._left_over if not self._carries_nothing(path))
        groups = {
            "missing from the checkpoint": self._missing,
            "of the checkpoint's without a place": left_over,
            "misshapen": self._misshapen,
        }
        lines = []
        for title, entries in groups.items():
            lines += [f"{len(entries)} {title}:"] if entries else []
            lines += [f"  {printable(entry)}" for entry in entries[:_MOST_NAMED]] + ["  ..."] * (
                len(entries) > _MOST_NAMED
            )
        return "\n".join(lines)

    def _carries_nothing(self, path: Path) -> bool:
        """A copy that was never used, a stream that nothing draws from now, or a constant that the model has too."""
        path, array = path[:-1], self._stored[path]
        if any(path[cut:] in self._unused for cut in range(len(path))) or _is_inline_constant(path):
            return True
        if all((*path[:-1], name, "value") in self._stored for name in ("key", "count")):
            return True
        return any(np.array_equal(buffer, array) for buffer in self._buffers if buffer.shape == np.shape(array))


def _is_inline_constant(path: Path) -> bool:
    """A tensor that the source's code makes is no state, and its number may have changed."""
    return bool(path) and path[-1].startswith("lifted_tensor")
