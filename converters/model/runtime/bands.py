"""Follows the code that builds an attention mask, without building it.

A model compares positions, combines that with its padding, and expands the result to `[batch, 1, queries, keys]`.
Such a tensor is the same along each diagonal, apart from a part that depends only on the key. `Bands` holds just that,
and each elementwise operator is applied to the parts. Whatever else reads the tensor gets it computed in full.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from converters.model.runtime.handles import Handle, handles, unwrap
from converters.model.runtime.meshes import at_trace_time
from converters.ops.registry import Operator

_SMALLEST_PLANE = 4097
"""Of queries times keys. A smaller tensor is followed only if it has a mask's usual shape."""

_MOST_BANDS = 4
_COMPARISONS = frozenset("lt le gt ge eq ne less less_equal greater greater_equal not_equal sub subtract".split())  # noqa: SIM905
CASTS = ("to", "type_as", "_to_copy", "clone", "alias")
_LIKE_ELEMENTWISE = frozenset({*CASTS, "where", "fusedops.scores_mask"})
_FILLED = {"full": 0, "ones": 0, "zeros": 0, "new_full": 1, "new_ones": 1, "new_zeros": 1}
"""Each with the position of its size."""
_RESHAPES = frozenset("view reshape unsqueeze squeeze contiguous slice".split())  # noqa: SIM905
_EXPANSIONS = frozenset({"expand", "expand_as", "broadcast_to"})
_DECIDING = dict.fromkeys(("__and__", "bitwise_and", "logical_and", "mul"), False)
_DECIDING |= dict.fromkeys(("__or__", "bitwise_or", "logical_or"), True)
STARTS = frozenset({*_FILLED, *_EXPANSIONS})
"""The operators that may make a mask of a floating-point tensor that is none."""

Compute = Callable[[tuple, dict[str, Any]], Handle]
"""Applies the operator at hand to other arguments."""


class Diagonals(NamedTuple):
    """A tensor that depends only on how far the key is from the query."""

    values: np.ndarray
    """From the last query and the first key, to the first query and the last key."""


class Choice(NamedTuple):
    """`where(condition, inside, outside)`, which is how a model turns a boolean mask into scores to add."""

    condition: Handle
    inside: Handle
    outside: float


class Bands(NamedTuple):
    kinds: np.ndarray
    """For each diagonal, the index of its part."""
    parts: tuple[Any, ...]
    """Arrays of the tensor's rank, each with one row for all queries."""
    choice: Choice | None = None


class Found(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    structure: Any


def constant_of(part: Any) -> Any:
    """Its one value, if that is known while JAX traces."""
    return part.flat[0].item() if isinstance(part, np.ndarray) and part.size == 1 else None


def _is_large(shape: Sequence[Any]) -> bool:
    plane = shape[-2:]
    return (
        len(plane) == 2
        and all(type(size) is int and size > 1 for size in plane)
        and (math.prod(plane) >= _SMALLEST_PLANE or (len(shape) == 4 and shape[1] == 1))
    )


def _one_row(handle: Handle) -> Any:
    """The tensor with one row for all queries, or None if they differ."""
    has_one_row = len(handle.shape) < 2 or handle.shape[-2] == 1
    if handle.structure is not None or not (has_one_row or handle.shape[-1] == 1):
        return None
    array = handle.read()
    if isinstance(array, np.ndarray) and array.size and (array == array.flat[0]).all():
        return array[(slice(1),) * array.ndim] if array.ndim else array
    return array if has_one_row else None


def _everywhere(part: Any, shape: tuple[int, ...]) -> Bands:
    return Bands(
        np.zeros(shape[-2] + shape[-1] - 1, int), (part.reshape((1,) * (len(shape) - part.ndim) + part.shape),)
    )


def bands_of(handle: Handle) -> Bands | None:
    structure = handle.structure
    if isinstance(structure, Diagonals):
        values, kinds = np.unique(structure.values, return_inverse=True)
        parts = tuple(np.full((1,) * len(handle.shape), value) for value in values[: _MOST_BANDS + 1])
        return Bands(kinds, parts) if len(parts) <= _MOST_BANDS else None
    return structure if isinstance(structure, Bands) else None


def follow(name: str, operator: Operator, args: tuple, kwargs: dict[str, Any], compute: Compute) -> Found | None:
    """What is known of the operator's result, if that may be a mask."""
    if name in _FILLED and len(args) > (at := _FILLED[name]):
        if not (isinstance(args[at], list | tuple) and _is_large(shape := tuple(args[at]))):
            return None
        part = compute((*args[:at], [1] * len(shape), *args[at + 1 :]), kwargs).read()
        return Found(shape, part.dtype, _everywhere(part, shape))
    if name in ("tril", "triu"):
        return _triangle(name, *args, **kwargs)
    if not (operator.elementwise or name in _LIKE_ELEMENTWISE) or "rng" in kwargs:
        return None
    if (name == "where" and len(args) < 3) or (name == "fusedops.scores_mask" and (args[2] or args[3])):
        return None

    operands = list(handles(args[:1] if name in CASTS else (args, kwargs)))  # another tensor gives a cast its dtype
    if not any(x.structure is not None or x.shape[-1:] == (1,) for x in operands):
        return None
    try:
        shape = np.broadcast_shapes(*(x.shape for x in operands))
    except (TypeError, ValueError):  # symbolic sizes, or a mistake that the operator reports better
        return None
    is_mask = _is_large(shape) or any(isinstance(x.structure, Bands | Diagonals) for x in operands)
    if not is_mask or any(x.structure is not None and x.shape[-2:] != shape[-2:] for x in operands):
        return None
    call = name, operands, shape, args, kwargs, compute
    found = _on_diagonals(*call) or _on_bands(*call)
    match args if name == "where" else ():
        case Handle() as condition, Handle() as inside, int() | float() as outside if bands_of(condition):
            choice, dtype = Choice(condition.snapshot(), inside.snapshot(), outside), inside.shape_and_dtype().dtype
            if found is None and jnp.issubdtype(dtype, jnp.floating):
                return Found(shape, dtype, choice)
            if found and isinstance(found.structure, Bands):
                return found._replace(structure=found.structure._replace(choice=choice))
    return found


def _first_position(handle: Handle, axis: int) -> int | None:
    """If it is known to count up along this one of the last two axes, and along no other."""
    shape = (1, 1, *handle.shape)
    if handle.structure is not None or shape[-3 - axis] != 1:
        return None
    array = handle.read()
    if not isinstance(array, np.ndarray) or array.dtype.kind != "i" or not array.size:
        return None
    counts = array.reshape(-1, shape[axis]) - np.arange(shape[axis])
    return int(counts.flat[0]) if (counts == counts.flat[0]).all() else None


def _on_diagonals(
    name: str, operands: list[Handle], shape: tuple[int, ...], args: tuple, kwargs: dict[str, Any], compute: Compute
) -> Found | None:
    distances = np.arange(1 - shape[-2], shape[-1])
    stand_ins: dict[Handle, np.ndarray] = {}
    if name in _COMPARISONS and len(args) == len(operands) == 2 and not kwargs:
        for rows, columns in (operands, operands[::-1]):
            first_query, first_key = _first_position(rows, -2), _first_position(columns, -1)
            if first_query is not None and first_key is not None:
                stand_ins = {rows: np.array([first_query], rows.read().dtype)}
                stand_ins[columns] = (first_key + distances).astype(columns.read().dtype)
    if not stand_ins:
        if not any(isinstance(x.structure, Diagonals) for x in operands):
            return None
        for x in operands:
            if isinstance(x.structure, Diagonals):
                stand_ins[x] = x.structure.values
            elif constant_of(row := _one_row(x)) is not None:
                stand_ins[x] = row.reshape(-1) if row.ndim else row
            else:
                return None
    with at_trace_time():
        values = np.asarray(compute(*_with_parts((args, kwargs), stand_ins)).read())
    shape = (1,) * (values.ndim - len(shape)) + shape
    return Found(shape, values.dtype, Diagonals(values.ravel()))


def _on_bands(
    name: str, operands: list[Handle], shape: tuple[int, ...], args: tuple, kwargs: dict[str, Any], compute: Compute
) -> Found | None:
    banded: dict[Handle, Bands] = {}
    for x in operands:
        if (bands := bands_of(x)) is None:
            if (row := _one_row(x)) is None:
                return None
            bands = Bands(np.zeros(shape[-2] + shape[-1] - 1, int), (row,))
        banded[x] = bands
    # Each combination of the operands' parts that some diagonal has.
    combinations, kinds = np.unique([bands.kinds for bands in banded.values()], axis=1, return_inverse=True)
    if combinations.shape[1] > _MOST_BANDS:
        return None

    parts = []
    for combination in combinations.T:
        chosen = {x: bands.parts[kind] for (x, bands), kind in zip(banded.items(), combination, strict=True)}
        part = compute(*_with_parts((args, kwargs), chosen)).read()
        deciding = _DECIDING.get(name) if part.dtype == bool else None
        if deciding is not None and any(constant_of(x) is deciding for x in chosen.values()):
            part = np.array(deciding)  # whatever the padding is, the future stays hidden
        parts.append(part)
    rank = max(len(shape), *(part.ndim for part in parts))
    parts = [part.reshape((1,) * (rank - part.ndim) + part.shape) for part in parts]
    return Found((1,) * (rank - len(shape)) + shape, parts[0].dtype, Bands(kinds.ravel(), tuple(parts)))


def _with_parts(arguments: Any, parts: dict[Handle, Any]) -> Any:
    return unwrap(arguments, lambda x: Handle(parts[x]) if x in parts else x)


def _triangle(name: str, x: Handle, diagonal: int = 0) -> Found | None:
    if (bands := bands_of(x)) is None:
        return None
    distances, dtype = np.arange(1 - x.shape[-2], x.shape[-1]), x.shape_and_dtype().dtype
    is_kept = distances <= diagonal if name == "tril" else distances >= diagonal
    parts = (*bands.parts, np.zeros((1,) * len(x.shape), dtype))
    return Found(x.shape, dtype, Bands(np.where(is_kept, bands.kinds, len(bands.parts)), parts))


def follow_view(name: str, base: Handle, take: Callable[[Any], Any]) -> Found | None:
    if name not in _EXPANSIONS and not (name in _RESHAPES and isinstance(base.structure, Bands | Diagonals)):
        return None
    view = jax.eval_shape(take, base.shape_and_dtype())
    structure, shape = base.structure, view.shape
    if structure is None:
        is_mask = len(shape) == 4 or not jnp.issubdtype(view.dtype, jnp.inexact)
        row = _one_row(base) if is_mask and _is_large(shape) else None
        return None if row is None else Found(shape, view.dtype, _everywhere(row, shape))
    if shape[-2:] != base.shape[-2:] or not isinstance(structure, Bands | Diagonals):
        return None
    if name not in _EXPANSIONS and math.prod(shape) != math.prod(base.shape):
        return None
    if isinstance(structure, Bands):
        before = shape if name in _EXPANSIONS else base.shape
        parts = tuple(regroup(part, before, shape) for part in structure.parts)
        structure = Bands(structure.kinds, parts, structure.choice if shape == base.shape else None)
    return Found(shape, view.dtype, structure)


def regroup(array: Any, before: tuple[int, ...], after: tuple[int, ...]) -> Any:
    """An array that broadcasts to `before`, when that is reshaped to `after` with the same last two axes."""
    plane = (1, 1, *array.shape)[-2:]
    if math.prod(array.shape) == math.prod(plane):
        return array.reshape(*[1] * (len(after) - 2), *plane)
    if before == after:
        return array.reshape((1,) * (len(after) - array.ndim) + array.shape)
    return jnp.broadcast_to(array, (*before[:-2], *plane)).reshape(*after[:-2], *plane)


class Window(NamedTuple):
    """A mask with one value outside a run of diagonals."""

    first_offset: int | None
    last_offset: int | None
    inside: Any
    outside: Any
    """None if the run covers all diagonals."""


def as_window(bands: Bands, queries: int, pick_outside: Callable[[list], Any]) -> Window | None:
    """`pick_outside` chooses, among the constant parts, the value that hides a key."""
    used = np.unique(bands.kinds)
    constants = {kind: constant_of(bands.parts[kind]) for kind in used}
    known = [value for value in constants.values() if value is not None]
    outside = pick_outside(known) if known and len(used) > 1 else None
    inner = [kind for kind in used if outside is None or constants[kind] != outside]
    if not inner or (len(inner) > 1 and (None in (values := {constants[kind] for kind in inner}) or len(values) > 1)):
        return None
    (diagonals,) = np.isin(bands.kinds, inner).nonzero()
    if diagonals[-1] - diagonals[0] + 1 != len(diagonals):
        return None
    first = None if diagonals[0] == 0 else int(diagonals[0]) - (queries - 1)
    last = None if diagonals[-1] == len(bands.kinds) - 1 else int(diagonals[-1]) - (queries - 1)
    return Window(first, last, bands.parts[inner[0]], None if len(inner) == len(used) else outside)
