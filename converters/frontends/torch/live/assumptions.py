"""Exports a live module, and checks what the exporter takes for granted about its constants, state and sizes."""

import ast
import functools
from collections.abc import Iterator
from typing import Any

from torch.utils._sympy.printers import PythonPrinter

from converters.common.errors import ConversionError
from converters.formats.pt2 import Exported
from converters.frontends.observing import CHANGES_ATTRIBUTE
from converters.frontends.torch.exported_signature import CONDITIONS, OWN_CODE_FOR_SIZE
from converters.frontends.torch.live.caches import Cache, check_constants, emptied
from converters.frontends.torch.live.comparing import gives_the_same
from converters.frontends.torch.live.exporting import Export, export, left_as_it_was
from converters.frontends.torch.live.inputs import Example
from converters.frontends.torch.live.observer import Observer
from converters.frontends.torch.live.small_sizes import (
    FreeAxis,
    free_axes,
    looks_at_derived_sizes,
    traced_inputs,
    wrong_sizes,
)


def checked_export(module: Any, example: Example, observer: Observer | None, caches: list[Cache]) -> Export:
    """In the modes that the modules are in."""
    with left_as_it_was(module):
        exported = export(module, example, observer, around=functools.partial(emptied, caches))
    check_constants(module, exported.program)
    if not module.training:
        _check_second_call(module, exported, caches)
    return exported._replace(wrong_sizes=wrong_sizes(module, exported, caches))


def _check_second_call(module: Any, exported: Export, caches: list[Cache]) -> None:
    """Refuses a module whose results depend on what its last call left in a plain attribute."""
    changes = [caveat for caveat in exported.caveats if caveat.text.startswith(CHANGES_ATTRIBUTE)]
    if not changes:
        return
    compare = functools.partial(gives_the_same, module, exported.program, exported.example, caches)
    try:
        has_state = not compare(calls=2) and compare(calls=1)
    except Exception:  # the module cannot be called twice, so there is nothing to differ from
        return
    if has_state:
        raise ConversionError(f"{changes[0]} A second call of this module shows that they do.")


def add_conditions(contents: Exported, exported: Export) -> None:
    """Adds the conditions on the inputs' sizes that PyTorch did not write into `contents`."""
    conditions: list[tuple[str, ...]] = []
    for sizes in exported.wrong_sizes:
        code = " or ".join(f"{_code_for(axis)} != {size}" for axis, size in sizes.items())
        conditions.append((code, OWN_CODE_FOR_SIZE))
    if "guards_code" not in contents.program:  # before 2.9
        conditions += [(code,) for code in _guards_of(exported)]
    if not looks_at_derived_sizes(exported):
        # The exporter asks whether a size is 1 to work out strides and broadcasting. Our operators do that themselves.
        conditions = [condition for condition in conditions if condition[1:] or not _is_not_one(condition[0])]
        guards = contents.program.get("guards_code", ())
        contents.program["guards_code"] = [code for code in guards if not _is_not_one(code)]
    contents.program[CONDITIONS] = conditions


def _is_not_one(code: str) -> bool:
    match ast.parse(code, mode="eval").body:
        case ast.Compare(_, [ast.NotEq() | ast.Gt()], [ast.Constant(1)]) | ast.Compare(
            _, [ast.GtE()], [ast.Constant(2)]
        ):
            return True
    return False


def _code_for(axis: FreeAxis) -> str:
    return f"T[{axis.name!r}].size()[{axis.axis}]"


def _guards_of(exported: Export) -> Iterator[str]:
    """The outcomes of the branches on sizes that the export has taken."""
    axes = free_axes(exported.program, exported.example)
    if not axes:
        return
    shape_env = next(iter(traced_inputs(exported.program).values())).fake_mode.shape_env
    names = {symbol: type(symbol)(_code_for(axis), **symbol.assumptions0) for symbol, axis in axes.items()}
    for condition in dict.fromkeys(shape_env.replace(guard.expr) for guard in shape_env.guards):
        if condition.free_symbols and condition.free_symbols <= names.keys():
            yield PythonPrinter().doprint(condition.xreplace(names))
