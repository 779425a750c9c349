"""Keeps a tied weight under the name that it has in `named_parameters()`.

NNX lists a shared Variable once, under the path that comes first in the alphabet. That is `lm_head` and not
`model.embed_tokens`, so a filter for the embedding would find nothing. Such a layer therefore only *borrows* the
Variable: it has it in a table here, which NNX does not see. A copy that NNX makes is not in that table, so the
innermost module around both layers holds a `Tie`, and lends the Variable again whenever it is used.
"""

import weakref
from typing import Any, NamedTuple

from flax import nnx

from converters.common.errors import ConversionError

_LENT = weakref.WeakKeyDictionary[nnx.Module, Any]()


class Tie(NamedTuple):
    """The paths of a Variable, from the module that holds this record."""

    owner: tuple[str, ...]
    borrower: tuple[str, ...]


class Borrower(nnx.Module):
    """A layer whose weight may belong to another."""

    def __getattr__(self, name: str) -> Any:
        if name != vars(self).get("_borrows"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if (variable := borrowed_by(self).get(name)) is None:
            raise ConversionError(
                f"This layer's `{name}` is tied to a weight that it cannot reach. Pass the whole model to a "
                "transformation and call its part inside, as in `nnx.jit(lambda model, x: model.encoder(x))`. If you "
                "have replaced the layer that held the weight, replace this one too."
            )
        return variable


class Lender(Borrower):
    """A module that may hold a `Tie`."""

    def __getattribute__(self, name: str) -> Any:
        value = object.__getattribute__(self, name)
        # NNX reads the second whenever it goes through a module, as in `nnx.iter_modules`.
        if isinstance(value, nnx.Module) or name == "_pytree__nodes":
            lend(self)
        return value


def borrowed_by(layer: Any) -> dict[str, nnx.Variable]:
    variable = _LENT.get(layer) if isinstance(layer, Borrower) else None
    name = vars(layer).get("_borrows") if variable is not None else None
    return {} if name is None or name in vars(layer) else {name: variable}  # type: ignore[dict-item]


def ties_of(module: Any) -> tuple[Tie, ...]:
    return object.__getattribute__(module, "__dict__").get("_ties", ())


def set_ties(module: nnx.Module, ties: tuple[Tie, ...]) -> None:
    """The borrowers give up the Variables that they have shared so far."""
    module._ties = ties  # type: ignore[attr-defined]
    for tie in ties:
        *path, name = tie.borrower
        layer = _at(module, path)
        can_borrow = isinstance(layer, Borrower) and vars(layer).get("_borrows", name) == name
        if can_borrow and name in vars(layer) and vars(layer)[name] is _at(module, tie.owner):
            delattr(layer, name)
            layer._borrows = name
    lend(module)


def lend(module: Any) -> None:
    for tie in ties_of(module):
        layer = _at(module, tie.borrower[:-1])
        if isinstance(layer, Borrower) and vars(layer).get("_borrows") == tie.borrower[-1]:
            _LENT[layer] = _at(module, tie.owner)


def members_of(module: nnx.Pytree) -> dict[str, Any]:
    """Its attributes, with a Variable that it borrows."""
    lend(module)
    return vars(module) | borrowed_by(module)


def twin_of(module: nnx.Module) -> Any:
    """A copy with the same Variables, which include those that it borrows from outside."""
    twin = nnx.merge(*nnx.split(module))
    for (_, layer), (_, copy) in zip(nnx.iter_modules(module), nnx.iter_modules(twin), strict=True):
        for variable in borrowed_by(layer).values():
            _LENT.setdefault(copy, variable)
    return twin


def _at(module: Any, path: Any) -> Any:
    for name in path:
        module = vars(module).get(name) if isinstance(module, nnx.Module) else None
    return module
