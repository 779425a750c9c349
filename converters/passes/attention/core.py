"""Finds the core of attention around a softmax: a product before it, one after it, and the steps between them."""

from collections.abc import Iterator
from typing import NamedTuple

from flax import nnx

from converters.graph.dataflow import Dataflow, only_node
from converters.graph.nodes import Argument, Node, Ref, names
from converters.graph.units import Tensor
from converters.ops.dtypes import CODES
from converters.ops.registry import OPERATORS, pure_form
from converters.ops.spelled_attention import SOFTMAXES
from converters.ops.tensors import QUERIES

FUSED = "scaled_dot_product_attention"
CASTS = ("to", "type_as", "_to_copy", "clone", "alias", "identity")
PRODUCTS = ("matmul", "bmm", "einsum")
_CHANGE_THE_SCORES = ("mul", "div", "true_divide", "tanh", "add", "sub", "masked_fill", "where")
_MOST_STEPS_BEFORE, _MOST_STEPS_AFTER = 24, 8


class Mismatch(Exception):
    """This is not attention that can be fused."""


def require(condition: object, reason: str = "") -> None:
    if not condition:
        raise Mismatch(reason)


class Core(NamedTuple):
    first: Node
    """The product of the queries and the keys."""
    middle: list[Node]
    """From the scores to the weights."""
    second: Node
    """The product with the values."""


def inner_node(node: Node) -> Node:
    """`nn.Softmax` is a module of its own, and some models wrap their products in modules too."""
    is_plain_call = node.op == "call" and not node.kwargs
    inner = only_node(node.args[0].module.methods.get(node.args[0].method)) if is_plain_call else None
    return inner if inner and inner.op in ("matmul", "bmm", *SOFTMAXES) else node


def is_view(node: Node) -> bool:
    """Whether it only rearranges its first argument, and lets gradients through."""
    if node.op in CASTS:
        codes = [arg for arg in (*node.args[1:], *node.kwargs.values()) if type(arg) in (int, str)]
        return all(str(CODES.get(code, code)).removeprefix("b").startswith(("float", "cpu")) for code in codes)
    is_detached = node.op in ("detach", "data")
    return node.op == "getitem" or (node.op in OPERATORS and OPERATORS[node.op].view and not is_detached)


def is_dropout(node: Node) -> bool:
    layer = node.args[0].module.layer if node.op == "call" else None
    return node.op == "dropout" or (layer is not None and issubclass(layer.cls, nnx.Dropout))


def is_product(node: Node) -> bool:
    """Of two computed tensors. One with a stored tensor is a layer."""
    operands = node.args[1] if node.op == "einsum" and isinstance(node.args[1], tuple) else node.args
    return inner_node(node).op in (*PRODUCTS, "baddbmm") and not any(isinstance(x, Tensor) for x in operands[-2:])


def operand(node: Node) -> Argument:
    """The argument of a step that the data comes through."""
    if node.op == "call":
        return node.args[1] if node.args[1:] else None
    return node.args[0][0] if node.op == "cat" and isinstance(node.args[0], tuple) else node.args[0]


def data_users(flow: Dataflow, node: Node) -> list[Node]:
    """Those that read the elements of its result, and not only its shape or dtype."""

    def reads_elements(user: Node) -> bool:
        is_model = user.op in ("type_as", "to", "view_as", "expand_as") and user.args[0] != Ref(str(node.target))
        return not (user.op in QUERIES or user.op == "dtype" or is_model)

    return list(filter(reads_elements, flow.users(node)))


def _ways_back(flow: Dataflow, value: Argument, depth: int = 0) -> Iterator[list[Node]]:
    """Each way from a product to `value`, with that product first. A bias may be a product too."""
    if depth > _MOST_STEPS_BEFORE or (node := flow.producer(value)) is None:
        return
    if is_product(node):
        yield [node]
    elif pure_form(node.op) in _CHANGE_THE_SCORES or is_view(node):
        sources = {"where": node.args[1:], "add": node.args[:2], "mul": node.args[:2]}.get(node.op, node.args[:1])
        for source in sources:
            yield from ([*way, node] for way in _ways_back(flow, source, depth + 1))


def _ways_on(flow: Dataflow, node: Node, depth: int = 0) -> Iterator[list[Node]]:
    """Each way from `node` to a product that takes it as its weights, with that product last."""
    for user in data_users(flow, node) if depth < _MOST_STEPS_AFTER else ():
        is_data = bool(user.args) and operand(user) in map(Ref, names(node.target))
        if inner_node(user).op in PRODUCTS and (is_data or user.op == "einsum"):
            yield [user]
        elif is_data and (is_view(user) or is_dropout(user)):
            yield from ([user, *way] for way in _ways_on(flow, user, depth + 1))


def cores_around(flow: Dataflow, softmax: Node) -> list[Core]:
    """Each way to read the code as attention. Raises `Mismatch`, with the reason, if there is none."""
    before, after = list(_ways_back(flow, operand(softmax))), list(_ways_on(flow, softmax))
    require(after, "the weights are changed between the softmax and the product with the values")
    require(before, "the scores go through an operator that the kernel does not have")
    return [Core(back[0], [*back[1:], softmax, *on[:-1]], on[-1]) for back in before for on in after]
