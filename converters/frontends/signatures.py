"""Names and orders a live module's example inputs by the signature of its `forward`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from converters.common.errors import InputError


class Inputs(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]


Methods = Mapping[str, Inputs | None]
"""Those to capture beside `forward`, each with its example inputs. None stands for those of the model."""


def in_signature_order(signature: inspect.Signature, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """This becomes the order of the converted model's inputs. Those that land in `**kwargs` come last."""
    return {name: kwargs[name] for name in dict.fromkeys([*signature.parameters, *kwargs]) if name in kwargs}


def positional_names(signature: inspect.Signature) -> tuple[str, ...]:
    return tuple(name for name, p in signature.parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD)


def positional_parameters(signature: inspect.Signature, captured: Sequence[str]) -> tuple[str, ...]:
    """Empty unless the example inputs left some out, so that a position may mean another input than in the source."""
    names = positional_names(signature)
    # A graph may have added an underscore to an input's name.
    return () if all(name in (own, own[:-1]) for name, own in zip(names, captured, strict=False)) else names


def shapes_by_name(dynamic_shapes: Any, names: Sequence[str]) -> dict[str, Any] | None:
    """`names` are those of the inputs, in the order in which the user gave them."""
    if dynamic_shapes is None:
        return None
    if isinstance(dynamic_shapes, Mapping):
        if dynamic_shapes.keys() <= set(names):
            return dict(dynamic_shapes)
    elif isinstance(dynamic_shapes, list | tuple) and len(dynamic_shapes) <= len(names):
        return dict(zip(names, dynamic_shapes, strict=False))
    raise InputError(
        f"`dynamic_shapes` must have an entry for some of the inputs {list(names)}, by name or by position, as in "
        f"`{{{next(iter(names), 'x')!r}: {{0: 'batch'}}}}`, but is {dynamic_shapes!r}."
    )
