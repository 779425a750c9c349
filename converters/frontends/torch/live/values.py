"""Fixes the sizes that a model reads from an integer input, such as a grid of patches, at those of the example.

The exporter's tensors have no values. But whatever follows from the integer inputs alone can be computed from the
example, by running that part of the graph. Each value that is used in this way gets a `fixed` marker, which becomes a
check, so the converted model refuses inputs that give another.

Where the exporter can do without the values, they are fixed only under `jit` (`fix_under_jit`). Where it cannot, the
model's code gets them as Python numbers (`fixing_values`).
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from converters.frontends.patching import patched
from converters.frontends.torch.live import operators
from converters.frontends.torch.live.inputs import Example, tensors_of

_DATA = re.compile(r"(.*_)?(ids|labels?|mask|positions)")
"""An input with such a name differs in every call, so a model would be of no use with one value of it."""

_MOST_VALUES = 1024
_SIZES = ""
"""Among the inputs that a value follows from, this stands for the free sizes of any of them."""

_READS = ("tolist", "item", "__int__", "__index__", "__bool__", "numpy", "__array__")
_SELECTS = re.compile(r"unique.*|nonzero|argwhere|masked_select|bincount|__getitem__")
_TAKES_SIZES = re.compile(r"arange|view|reshape|unflatten|expand|repeat|narrow|split|pad|(new_)?(zeros|ones|empty)")


def _integer_inputs(example: Example) -> dict[int, str]:
    """The names of those that may be fixed, by their positions among the example's tensors."""
    named = [(name, x) for name, nest in example.by_name.items() for x in tensors_of(nest)]
    is_integer = [x.dtype in (torch.int32, torch.int64) for _, x in named]
    return {index: name for index, (name, _) in enumerate(named) if is_integer[index] and not _DATA.fullmatch(name)}


def stored_numbers(module: Any) -> dict[str, torch.Tensor]:
    """The buffers that hold one integer and are no part of the state dict, such as a convolution's stride."""
    return {
        f"{path}.{name}".lstrip("."): x.clone()
        for path, inner in module.named_modules()
        for name, x in inner._buffers.items()
        if x is not None and x.dtype == torch.int64 and not x.ndim and name in inner._non_persistent_buffers_set
    }


def has_values_to_fix(module: Any, example: Example) -> bool:
    return not example.fixes_values and bool(_integer_inputs(example) or stored_numbers(module))


@contextlib.contextmanager
def _for_real() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


class _Known(NamedTuple):
    value: Any
    inputs: frozenset[str] = frozenset()
    """Those that it follows from."""


class _Evaluator:
    """Runs the nodes of a graph, which may still be growing, that follow from integer inputs and constants alone."""

    def __init__(self, example: Example, placeholders: list[Node], constants: Mapping[str, Any]) -> None:
        tensors, self._constants = tensors_of(example.by_name), constants
        with _for_real():
            names = _integer_inputs(example).items()
            self._known = {placeholders[at]: _Known(tensors[at].clone(), frozenset({name})) for at, name in names}
        self._done: set[Node] = set()

    def __call__(self, wanted: Node) -> _Known | None:
        # All of them run in order, because a node may write to the result of another.
        for node in wanted.graph.nodes:
            if node not in self._done:
                self._done.add(node)
                with _for_real(), contextlib.suppress(Exception):  # then it stays unknown, as most nodes do
                    self._known[node] = self._known.get(node) or self._compute(node)
        known = self._known.get(wanted)
        return None if known is None or known.inputs == {_SIZES} else known

    def _compute(self, node: Node) -> _Known:
        if isinstance(size := node.meta.get("val"), torch.SymInt) and size.node.has_hint():
            return _Known(int(size.node.hint), frozenset() if size.node.expr.is_number else frozenset({_SIZES}))
        if node.op != "call_function":
            return _Known(self._constants[str(node.target)].clone())
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda other: self._known[other].value)
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise ValueError("it is random")
        inputs = frozenset().union(*(self._known[other].inputs for other in node.all_input_nodes))
        return _Known(node.target(*args, **kwargs), inputs)


def _marker_arguments(known: _Known | None) -> tuple[list[int], list[int], str] | None:
    """Those of a `fixed` marker that describe the value. None if it cannot be fixed."""
    with _for_real():
        if known is None or known.value.is_floating_point() or known.value.numel() > _MOST_VALUES:
            return None
        return known.value.long().ravel().tolist(), list(known.value.shape), ", ".join(sorted(known.inputs - {_SIZES}))


def fix_under_jit(program: Any, example: Example) -> None:
    """Adds a marker wherever the program takes a size from an integer input, which `jit` would not know."""
    graph, signature = program.graph, program.graph_signature
    readers = [(node, tensor) for node in graph.nodes if (tensor := _gives_a_size(node))]
    if not (readers and _integer_inputs(example)):
        return
    given = (node for node in graph.find_nodes(op="placeholder") if node.name in signature.user_inputs)
    constants = {name: program.constants[key] for name, key in signature.inputs_to_lifted_tensor_constants.items()}
    evaluate = _Evaluator(example, [node for node in given if torch.is_tensor(node.meta["val"])], constants)
    for reader, tensor in readers:
        if (described := _marker_arguments(evaluate(tensor))) and described[-1]:
            with graph.inserting_before(reader):
                marker = graph.call_function(operators.fixed, (tensor, *described, False))
            marker.meta = reader.meta | {"val": tensor.meta["val"], "unbacked_bindings": {}}
            reader.replace_input_with(tensor, marker)


def _gives_a_size(node: Node) -> Node | None:
    """The tensor whose values this node turns into the size of another, if it does."""
    aten = torch.ops.aten
    if node.target in (aten.item.default, aten._local_scalar_dense.default):
        return node.all_input_nodes[0] if _is_used_as_size(node) else None
    if node.target in (aten.repeat_interleave.Tensor, aten.repeat_interleave.self_Tensor):
        return node.all_input_nodes[-1] if node.kwargs.get("output_size") is None else None
    return None


def _is_used_as_size(number: Node) -> bool:
    for user in number.users:
        if isinstance(user.meta.get("val"), torch.SymInt) and _is_used_as_size(user):
            return True
        if getattr(user.target, "namespace", "") != "aten" or not tensors_of(user.meta.get("val")):
            continue
        schema = user.target._schema
        parameters = [
            p for p, arg in zip(schema.arguments, user.args, strict=False) if number in pytree.tree_leaves(arg)
        ]
        is_position = schema.name in ("aten::select", "aten::narrow")  # which `jit` need not know
        is_size = any("int" in str(p.type) and (p.name == "length" or not is_position) for p in parameters)
        if is_size or schema.name == "aten::arange":
            return True
    return False


@contextlib.contextmanager
def fixing_values(example: Example, inputs: list[torch.Tensor], numbers: Mapping[Any, Any]) -> Iterator[None]:
    """For the time that the model's code runs in an export, on these `inputs` in place of the example's tensors.

    `numbers` has the value of each fake tensor that stands for one of the `stored_numbers`.
    """
    if not example.fixes_values:
        yield
        return
    # A fake tensor's own `tolist` would read each element by itself.
    with patched(torch, "_subclasses.FakeTensor.tolist", torch.Tensor.tolist), _Fixing(example, inputs, numbers):
        yield


class _Attributes(dict):
    """The constants of a graph that is being traced."""

    def __init__(self, root: Any) -> None:
        self._root = root

    def __missing__(self, name: str) -> Any:
        constant = getattr(self._root, name)
        return constant.constant if isinstance(constant, FakeTensor) else constant


class _Fixing(TorchFunctionMode):
    def __init__(self, example: Example, inputs: list[torch.Tensor], numbers: Mapping[Any, Any]) -> None:
        super().__init__()
        self._tracer = get_proxy_mode().tracer
        placeholders = [get_proxy_slot(x, self._tracer).proxy.node for x in inputs]
        constants = _Attributes(self._tracer.root)
        constants.update({get_proxy_slot(x, self._tracer).proxy.node.target: value for x, value in numbers.items()})
        self._evaluate = _Evaluator(example, placeholders, constants)
        self._fixed = {_SIZES}

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        # A branch or a selection is no reason to fix an input.
        if name in _READS and (name != "__bool__" or self._is_settled(args[0])):
            if (value := self._fix(args[0])) is not None:
                with _for_real():
                    return func(value, *args[1:], **kwargs)
        elif name == "repeat_interleave":
            return self._repeat(*args, **kwargs)
        elif _TAKES_SIZES.fullmatch(name):
            first = 0 if name in ("arange", "zeros", "ones", "empty") else 1
            args = (*args[:first], *pytree.tree_map_only(torch.Tensor, self._as_size, args[first:]))
        elif self._selects(name, args) and all(map(self._is_settled, tensors_of(args))):
            values = pytree.tree_map_only(torch.Tensor, self._fix, args)
            with _for_real():
                results = pytree.tree_map_only(torch.Tensor, torch.Tensor.numpy, func(*values, **kwargs))
            return pytree.tree_map(torch.tensor, results)
        elif name in ("__getitem__", "__setitem__"):
            args = (args[0], pytree.tree_map_only(slice, self._with_fixed_bounds, args[1]), *args[2:])
        if name == "tolist" and isinstance(args[0], FakeTensor):  # as the method that has been replaced does
            return args[0].item() if not args[0].ndim else [self.__torch_function__(func, (), (x,)) for x in args[0]]
        return func(*args, **kwargs)

    def _known(self, tensor: torch.Tensor) -> _Known | None:
        slot = get_proxy_slot(tensor, self._tracer, None)
        return slot and self._evaluate(slot.proxy.node)

    def _is_settled(self, tensor: torch.Tensor) -> bool:
        """Whether it follows from constants, and from inputs that have been fixed already."""
        known = self._known(tensor)
        if known is None or not known.inputs <= self._fixed:
            return False
        return not known.inputs or _marker_arguments(known) is not None

    def _fix(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Its value, if that can be known."""
        if (known := self._known(tensor)) is None:
            return None
        if described := _marker_arguments(known):
            operators.fixed(tensor, *described, True)
            self._fixed |= known.inputs
        return known.value if described or not known.inputs else None

    def _as_size(self, size: Any) -> Any:
        if not isinstance(size, torch.Tensor) or size.ndim or (value := self._fix(size)) is None:
            return size
        with _for_real():
            return value.item()

    def _with_fixed_bounds(self, span: slice) -> slice:
        return slice(*map(self._as_size, (span.start, span.stop, span.step)))

    @staticmethod
    def _selects(name: str, args: tuple) -> bool:
        has_mask = any(index.dtype == torch.bool for index in tensors_of(args[1:]))
        return bool(_SELECTS.fullmatch(name)) and (has_mask or name != "__getitem__")

    def _repeat(self, input: torch.Tensor, repeats: Any = None, dim: int | None = None, **options: Any) -> torch.Tensor:
        if repeats is None:
            input, repeats = torch.arange(len(input), device=input.device), input
        if isinstance(repeats, torch.Tensor) and repeats.numel() == 1:
            repeats = self._as_size(repeats.reshape(()))
        if isinstance(repeats, torch.Tensor) and (counts := self._fix(repeats)) is not None:
            with _for_real():
                options["output_size"] = int(counts.sum())
        return torch.repeat_interleave(input, repeats, dim, **options)
