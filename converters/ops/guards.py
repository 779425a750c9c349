"""Checks that the inputs are among those that an exported graph holds for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from converters.common.errors import InputError, printable

_ADVICE = (
    "To let a size vary, pass `dynamic_shapes` to `load_model` or to `torch.export.export`, as in "
    "`dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]`, with an example that has 2 or more there. If PyTorch cannot "
    "keep it dynamic, convert again with an example of this size, or use `torch.jit.trace`."
)


def _refuse(problem: str, advice: str = _ADVICE) -> InputError:
    return InputError(f"The model was exported for {printable(problem)}. {advice}")


def _refuse_form(label: str, given: Any, rank: int) -> InputError:
    found, advice = f"a {type(given).__name__}", "Pass it in the same form as to the source."
    if hasattr(given, "shape"):
        found = f"one of shape {tuple(given.shape)}"
    elif isinstance(given, Mapping):
        advice = "To pass its items by name, write `model(**inputs)`, or `example_kwargs=inputs` in an export."
    elif given is None:
        found = "None"
    return _refuse(f"`{label}` as a tensor of {rank} axes, but got {found}", advice)


def check_sizes(
    labels: Sequence[str], tensors: Sequence[Any], shapes: Sequence[Sequence[int | str | None]], ranges: Sequence[tuple]
) -> None:
    limits, seen = {name: (least, most) for name, least, most in ranges}, dict[str, tuple[int, str]]()
    for label, tensor, shape in zip(labels, tensors, shapes, strict=True):
        if len(given := getattr(tensor, "shape", ())) != len(shape) or not hasattr(tensor, "shape"):
            raise _refuse_form(label, tensor, len(shape))
        for axis, (size, expected) in enumerate(zip(given, shape, strict=True)):
            place = f"`{label}.shape[{axis}]`"
            if isinstance(expected, int) and size != expected:
                raise _refuse(f"{place} fixed at {expected}, but got {size}")
            if isinstance(expected, str):
                (first, other), (least, most) = (
                    seen.setdefault(expected, (size, place)),
                    limits.get(expected, (0, None)),
                )
                if size != first:
                    raise _refuse(f"{place} equal to {other}, but got {size} and {first}")
                if size < least or (most is not None and size > most):
                    raise _refuse(f"{place} from {least}{f' to {most}' if most else ' up'}, but got {size}")


def check_constant(label: str, given: Any, expected: Any) -> None:
    if hasattr(given, "shape") or given != expected:
        advice = "Export it again for another value. Under `jit`, close over Python values instead of passing them."
        raise _refuse(f"`{label}` fixed at {expected!r}, but got {given}", advice)


def check_guard(holds: bool, condition: str, advice: str = _ADVICE) -> None:
    if not holds:
        raise _refuse(f"inputs that satisfy `{condition}`, and these do not", advice)


def check_rank(label: str, tensor: Any, rank: int) -> None:
    """An input that a call leaves out passes."""
    if tensor is not None:
        check_sizes([label], [tensor], [(None,) * rank], ())


def check_length(label: str, tokens: Any, most: int, positions: Any = None) -> None:
    if positions is None and (shape := getattr(tokens, "shape", ())) and shape[-1] > most:
        raise InputError(
            printable(f"The model has {most} positions, but `{label}` has {shape[-1]} tokens. Truncate it.")
        )


GUARDS: dict[str, Callable[..., None]] = {
    check.__name__: check for check in (check_sizes, check_constant, check_guard, check_rank, check_length)
}
