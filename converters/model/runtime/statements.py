"""The nodes that need more than their arguments: the module's mode or state, or what one call of the model shares."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from converters.common.errors import ConversionError
from converters.graph.nodes import Node
from converters.model.runtime.dispatch import without_gradients
from converters.model.runtime.handles import Handle, unwrap, wrap
from converters.model.runtime.run import to_arrays
from converters.ops.custom_gradient import with_custom_vjp

if TYPE_CHECKING:
    from converters.model.runtime.executor import Frame


def _by_mode(frame: "Frame", node: Node) -> Any:
    in_eval, in_training = node.args
    return frame.block(in_eval if frame.module.deterministic else in_training)


def _custom_gradient(frame: "Frame", node: Node) -> Any:
    outputs, inputs, saved = frame.evaluate(node.args[:3])
    if not frame.run.with_gradients:
        return without_gradients(outputs)

    def backward(*operands: Any) -> Any:
        inner = frame.apart(frame.module)
        inner.bind(node.args[3].inputs, wrap(operands))
        with inner.settings():
            return unwrap(list(inner.block(node.args[3])))

    read = functools.cache(Handle.read)  # so that an output which is saved is the same array in both
    return wrap(with_custom_vjp(unwrap(outputs, read), unwrap(inputs, read), unwrap(saved, read), backward))


def _set_state(frame: "Frame", node: Node) -> None:
    variable = frame.follow(node.args[0].path)
    value = frame.evaluate(node.args[1])
    if value is not frame.run.open(variable, None):  # `self.count += 1` assigns the tensor that it has written to
        frame.run.opened[id(variable)] = variable, value, frame.run.opened[id(variable)][2]


def _is_grad_enabled(frame: "Frame", node: Node) -> bool:
    return frame.run.with_gradients


def _set_grad_enabled(frame: "Frame", node: Node) -> None:
    frame.run.with_gradients = frame.evaluate(node.args[0])


def _tap(frame: "Frame", node: Node) -> None:
    frame.run.taps[node.args[0]] = to_arrays(frame.evaluate(node.args[1]))


def _tapped(frame: "Frame", node: Node) -> Any:
    if node.args[0] not in frame.run.taps:
        raise ConversionError(f"the output {node.args[1]!r} was not computed for these inputs")
    return wrap(frame.run.taps[node.args[0]])


def _stash(frame: "Frame", node: Node) -> None:
    frame.run.taps[node.args[0]] = frame.evaluate(node.args[1])


def _stashed(frame: "Frame", node: Node) -> Any:
    if node.args[0] not in frame.run.taps:
        raise ConversionError(
            "it reads a value that another of the source's modules leaves in a Python object, and that module has "
            "not run. Call the module around both, and keep the one that makes the value"
        )
    return frame.run.taps[node.args[0]]


def _is_instance(frame: "Frame", node: Node) -> bool:
    kinds = {"Tensor": Handle, "List": list, "Tuple": tuple, "Dict": dict, "NoneType": type(None)}
    kinds |= {kind.__name__: kind for kind in (int, float, bool, str, list, tuple, dict)}
    return type(frame.evaluate(node.args[0])) in [kinds.get(name) for name in node.args[1]]


STATEMENTS: dict[str, Callable[["Frame", Node], Any]] = {
    "by_mode": _by_mode,
    "custom_gradient": _custom_gradient,
    "get_state": lambda frame, node: frame.evaluate(node.args[0]),
    "set_state": _set_state,
    "is_grad_enabled": _is_grad_enabled,
    "set_grad_enabled": _set_grad_enabled,
    "isinstance": _is_instance,
    "stash": _stash,
    "stashed": _stashed,
    "tap": _tap,
    "tapped": _tapped,
}
