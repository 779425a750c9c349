"""Paddle's loops and branches, as the graph's `loop` and `cond`.

A Paddle block assigns to the variables around it, and a graph assigns each name once. So each outer variable that a
block writes becomes one more result of the block, beside those that PIR declares.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from converters.common.errors import ConversionError, printable
from converters.formats.paddle_program import Block, Operation, walk
from converters.frontends.paddle.values import TensorArray, Value
from converters.graph.builder import fresh
from converters.graph.nodes import Argument, Graph, Ref

if TYPE_CHECKING:
    from converters.frontends.paddle.translator import Translator

OPTIMIZED_BLOCKS = (
    "Paddle-Lite's optimizer has rewritten a program with loops or branches, which is not supported. Load the program "
    "that was given to the optimizer."
)

_NO_VALUE = 1.77113e27
"""`paddle.jit` gives this value to a variable that one branch does not assign."""


def overwritten(op: Operation) -> str | None:
    """The variable that one of PIR's in-place operations writes to."""
    if not op.type.endswith("_") or re.search("batch_norm|share_data|array_write", op.type):
        return None
    return op.inputs[1 if op.type.endswith("assign_out_") else 0][0]


def written(op: Operation) -> list[str]:
    """The variables that an operation gives a value, in its blocks too."""
    found: list[str] = []
    for inner in walk([op]):
        found += [name for slot in inner.outputs.values() for name in slot]
        found += filter(None, [overwritten(inner)])
    return list(dict.fromkeys(found))


def translate_while(translator: "Translator", op: Operation) -> bool:
    """PIR passes the condition and the loop's variables in and out. ProgramDesc assigns them all."""
    (body,) = _blocks(op)
    (condition,) = op.inputs.get("Condition") or op.inputs[0]
    passed = [name for index in range(1, len(body.arguments) + 1) for name in op.inputs[index]]
    assigned = _assigned_outside(translator, op)
    going, *first = _values(translator, [condition, *passed, *assigned])

    was_in_loop, translator.b.is_in_loop = translator.b.is_in_loop, True
    with translator.scope() as nodes:
        inputs = _rebind(translator, [*body.arguments, *assigned], first)
        translator.run([*_detached_before(translator, assigned), *body.operations])
        translator.b.is_in_loop = was_in_loop
        results = [*(body.results or [condition]), *assigned]
        if translator.is_lost([*results, *written(op)]):
            return False
        outputs = _refs(_values(translator, results))

    graph = Graph((fresh("turn"), *inputs), tuple(nodes), outputs)
    target = _rebind(translator, [*_declared_results(op), *assigned], first)
    translator.b.emit("loop", None, going.ref, _refs(first), graph, into=target)
    return True


def translate_if(translator: "Translator", op: Operation) -> bool:
    """ProgramDesc's `conditional_block` has no `else`. A second one follows, and `select_input` joins their results."""
    if not op.attributes.get("is_scalar_condition", True):
        raise ConversionError("a block that runs if its inputs are not empty is not supported")
    (condition,) = _values(translator, op.inputs.get("Cond") or op.inputs[0])
    assigned = _assigned_outside(translator, op)

    branches, results = [], []
    for block in (*_blocks(op), Block(()))[:2]:
        with translator.scope() as nodes:
            translator.run(block.operations)
            if translator.is_lost([*block.results, *written(op)]):
                return False
            results.append(_values(translator, [*block.results, *assigned]))
        branches.append(Graph((), tuple(nodes), _refs(results[-1])))

    kinds = [then if isinstance(then, TensorArray) else otherwise for then, otherwise in zip(*results, strict=True)]
    target = _rebind(translator, [*_declared_results(op), *assigned], kinds)
    translator.b.emit("cond", condition.ref, *branches, into=target)
    return True


def translate_select_input(translator: "Translator", op: Operation) -> bool:
    if len(op.inputs["X"]) != 2:
        raise ConversionError(f"it chooses between {len(op.inputs['X'])} inputs, and only two are supported")
    mask, otherwise, then = _values(translator, [*op.inputs["Mask"], *op.inputs["X"]])
    branches = [Graph((), (), (value.ref,)) for value in (then, otherwise)]
    translator.b.emit("cond", mask.ref, *branches, into=_rebind(translator, op.outputs["Out"], [then]))
    return True


CONTROL_FLOW: dict[str, Callable[["Translator", Operation], bool]] = {
    "while": translate_while,
    "if": translate_if,
    "conditional_block": translate_if,
    "conditional_block_infer": translate_if,
    "select_input": translate_select_input,
}
"""Each returns False if an operation inside could not be translated."""


def _blocks(op: Operation) -> tuple[Block, ...]:
    if not op.blocks:
        raise ConversionError(OPTIMIZED_BLOCKS)
    return op.blocks


def _declared_results(op: Operation) -> list[str]:
    """PIR's. A ProgramDesc lists what the block assigns instead."""
    return [name for slot, names in op.outputs.items() if isinstance(slot, int) for name in names]


def _assigned_outside(translator: "Translator", op: Operation) -> list[str]:
    """The variables that an operation's blocks write, and that outlive them. An array changes in place instead."""
    inside = [inner for block in op.blocks for inner in walk(block.operations)]
    replaced = [name for inner in inside if not inner.blocks and "Array" not in inner.inputs for name in written(inner)]
    listed = op.outputs.get("Out", ())
    outliving = [name for name in dict.fromkeys(replaced) if translator.is_defined(name) or name in listed]
    # A ProgramDesc lists a batch norm's statistics among its results. They stay the layer's own, and it updates them.
    return [name for name in outliving if name not in translator.program.weights]


def _detached_before(translator: "Translator", assigned: Sequence[str]) -> list[Operation]:
    """Paddle 2 puts a loop's `state.detach()` in front of the loop. It shares the state's memory, and so follows it."""
    shares = [op for op in walk(translator.program.operations) if op.type == "share_data"]
    return [op for op in shares if op.inputs["X"][0] in assigned and translator.is_defined(op.outputs["Out"][0])]


def _values(translator: "Translator", names: Sequence[str]) -> list[Value]:
    values = []
    for name in names:
        value = translator.read_for_gradient(name) if translator.is_defined(name) else None
        if value is None or _is_placeholder(value):
            value = Value(translator.b.undefined())
        if value.lengths is not None:
            raise ConversionError(printable(f"the LoD tensor {name!r} cannot pass through a loop or a branch"))
        values.append(value)
    return values


def _is_placeholder(value: Value) -> bool:
    return any(isinstance(item, float) and math.isclose(item, _NO_VALUE, rel_tol=1e-6) for item in value.items or ())


def _refs(values: Sequence[Value]) -> tuple[Argument, ...]:
    return tuple(value.ref for value in values)


def _rebind(translator: "Translator", names: Sequence[str], like: Sequence[Value]) -> tuple[str, ...]:
    """Gives each variable a new value of the graph, of the kind in `like`. Returns the names of those."""
    target = tuple(map(fresh, names))
    for name, new, old in zip(names, target, like, strict=True):
        translator.write(name, dataclasses.replace(old, ref=Ref(new), items=None))
    return target
