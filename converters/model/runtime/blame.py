"""Names the innermost layer in any error that a node raises."""

from typing import TYPE_CHECKING, NoReturn

import jax

from converters.common.errors import ConversionError, InputError, UnknownSize, printable
from converters.graph.nodes import Node, reads, stem
from converters.model.interface import graphs_of, source_of

if TYPE_CHECKING:
    from converters.model.runtime.executor import Frame

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def raise_at(frame: "Frame", node: Node, error: Exception) -> NoReturn:
    if isinstance(error, InputError) or hasattr(error, "is_blamed"):
        raise error
    action = ".".join(node.args[0].module) if node.op == "call" else node.op
    where = printable(f"{frame.place()} failed at `{action}`")
    if isinstance(error, _NEEDS_VALUES):
        blamed: Exception = ConversionError(
            f"{where}: it needs a value that is not known under `jit`. If that value is a Python argument, use "
            "it inside the compiled function instead of passing it in. If a branch or a shape depends on the "
            "data, call the model without `jit`."
        )
    elif isinstance(error, OverflowError):
        blamed = ConversionError(f"{where}: an integer does not fit in 32 bits. Set `jax_enable_x64` first.")
    elif isinstance(error, UnknownSize) and (inputs := _input_names(frame, node)):
        blamed = ConversionError(f"{where}: {error} To get its inputs, pass `outputs={inputs}`.")
    elif isinstance(error, ConversionError):
        blamed = ConversionError(f"{where}: {str(error).rstrip('.')}.")
    else:
        error.add_note(f"{where}.")
        error.is_blamed = True  # type: ignore[attr-defined]
        raise error
    blamed.is_blamed = True  # type: ignore[attr-defined]
    raise blamed from error


def _input_names(frame: "Frame", node: Node) -> list[str]:
    """The names that `outputs=` has for a node's inputs. Only a Paddle program names all of its values."""
    source = source_of(frame.module)
    known = source.ranges.listed if source and source.framework == "paddle" else ()
    own_inputs = graphs_of(frame.module)["forward"].inputs if known else ()
    return [stem(name) for name in reads(node) if stem(name) in known and name not in own_inputs]
