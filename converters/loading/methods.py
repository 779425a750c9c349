"""The `methods` option of `load_model`."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from converters.assembly.linking import attribute_name
from converters.common.errors import ConversionError, InputError, printable
from converters.graph.nodes import CACHED
from converters.loading.examples import Example
from converters.model.interface import GraphModule, graphs_of
from converters.model.runtime.signature import FORWARD

MethodsOption = str | Iterable[str] | Mapping[str, Any] | None


def parse_methods(methods: MethodsOption) -> dict[str, Example | None]:
    """Each name with its own example inputs, if it has any."""
    if not isinstance(methods, Mapping):
        methods = dict.fromkeys([methods] if isinstance(methods, str) else methods or ())
    for name in methods:
        if not (isinstance(name, str) and name.isidentifier()):
            raise InputError(f"`methods` must have the names of the model's own methods, but has {name!r}.")
        is_variant = name != "forward" and FORWARD.fullmatch(name)
        if is_variant or name.startswith(CACHED) or attribute_name(name) != name:
            raise InputError(f"A converted model needs the name `{name}` for itself. Give the method another name.")
    return {name: _as_example(inputs) for name, inputs in methods.items()}


def _as_example(inputs: Any) -> Example | None:
    if isinstance(inputs, Mapping):
        return Example((), dict(inputs))
    return None if inputs is None else Example(inputs if isinstance(inputs, tuple) else (inputs,))


def check_has_methods(model: GraphModule, names: Collection[str]) -> None:
    """A script or a saved model may have them already."""
    if missing := [name for name in names if name not in graphs_of(model)]:
        raise ConversionError(
            printable(f"This source has no code for {missing}. `methods` captures those of a live PyTorch module. ")
            + "For any other source, convert a module whose `forward` calls that method."
        )
