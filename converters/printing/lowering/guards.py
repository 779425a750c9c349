"""An export holds only for some sizes. Those that the written code would not notice by itself become assertions."""

import itertools
import re

from converters.graph.nodes import Argument, Node
from converters.printing.lowering.rewriter import Rewriter
from converters.printing.lowering.types import Type

_LABELS = re.compile("label|^(start|end)_positions$")
_FITS_32_BITS = re.compile(r"[\w.\[\]*() ]+ <= 2147483647")  # only PyTorch's choice of a kernel depends on this


def check(b: Rewriter, node: Node, is_pretrained: bool) -> None:
    """transformers has no code of its own for inputs whose sizes differ, so there only the limits of each count."""
    match node.op, node.args:
        case "check_guard", (holds, condition, *_):
            inputs = set(re.findall(r"(\w+)\.shape", condition))
            is_idle = is_pretrained and (len(inputs) > 1 or any(map(_LABELS.search, inputs)))
            if not (is_idle or _FITS_32_BITS.fullmatch(condition)):
                require(b, holds)
        case "check_length", (_, tokens, most, *positions):
            fits = b.emit("le", tokens if b.type(tokens).kind == "number" else b.emit("size", tokens, -1), most)
            require(b, b.emit("any", (*(b.emit("__isnot__", given, None) for given in positions), fits)))
        case "check_constant", (_, given, expected):
            require_equal(b, given, expected)
        case "check_sizes", (labels, tensors, shapes, ranges):
            for label, tensor, shape in zip(labels, tensors, shapes, strict=True):
                if not (is_pretrained and _LABELS.search(label)):
                    _check_shape(b, tensor, shape, {} if is_pretrained else {name: rest for name, *rest in ranges})


def require(b: Rewriter, holds: Argument) -> None:
    if holds is not True:
        b.add("assert", holds)


def require_equal(b: Rewriter, given: Argument, expected: Argument) -> None:
    if expected is None or expected is False:  # a flag is as often left at None as it is set to False
        require(b, b.emit("__not__", given) if expected is False else b.emit("__is__", given, None))
    else:
        require(b, b.emit("__is__" if expected is True else "eq", given, expected))


def _check_shape(b: Rewriter, x: Argument, shape: tuple, ranges: dict) -> None:
    for is_fixed, run in itertools.groupby(enumerate(shape), key=lambda pair: isinstance(pair[1], int)):
        axes, sizes = zip(*run, strict=True)
        if not is_fixed:
            for axis, size in zip(axes, sizes, strict=True):
                least, most = ranges.get(size, (0, None))
                require(b, least <= 1 or b.emit("ge", b.emit("size", x, axis), least))
                require(b, most is None or b.emit("le", b.emit("size", x, axis), most))
            continue
        equalities = [b.emit("eq", b.emit("size", x, axis), size) for axis, size in zip(axes, sizes, strict=True)]
        if len(axes) > 1:
            end = None if axes[-1] == len(shape) - 1 else axes[-1] + 1
            require(b, b.add("has_sizes", x, axes[0] or None, end, sizes, gives=Type("number", "bool")))
        elif not (axes == (1,) and len(shape) == 4):  # a convolution checks the channels
            require(b, equalities[0])
        b.known |= {repr(("assert", (each,), {})): each for each in equalities}
