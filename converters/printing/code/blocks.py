"""The statements for branches, loops and custom gradients."""

import ast
from typing import TYPE_CHECKING, Any

from converters.graph.nodes import Argument, Graph, Items, Node, Ref, leaves, names, reads
from converters.graph.stacks import FOR_EACH
from converters.printing.syntax import Symbol, assign, call, code, function, negated, nodes_in, statement

if TYPE_CHECKING:
    from converters.printing.code.statements import Body


def _is_negative(test: ast.expr) -> bool:
    return isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)


def _branch(body: "Body", node: Node) -> None:
    test = body.fitted(lambda: body.value(node.args[0]))
    body.add()
    body.add(ast.If(test, *(body.block(block, names(node.target)) for block in node.blocks)))


def as_choice(branch: ast.stmt) -> ast.expr | None:
    """The value that a branch assigns, if each side does nothing else."""
    match branch:
        case ast.If(test, [ast.Assign([ast.Name(name)], first)], [ast.Assign([ast.Name(other)], second)]) if (
            name == other
        ):
            if _is_negative(test):
                test, first, second = negated(test), second, first
            is_flag = isinstance(test, ast.Compare) or isinstance(getattr(test, "value", None), bool)
            for condition, chosen, otherwise in ((test, first, second), (negated(test), second, first)):
                is_plain = is_flag and not hasattr(otherwise, "varying")
                if is_plain and getattr(otherwise, "value", None) is False:
                    return ast.BoolOp(ast.And(), [condition, chosen])
                if is_plain and getattr(otherwise, "value", None) is True:
                    return ast.BoolOp(ast.Or(), [negated(condition), chosen])
            return ast.IfExp(test, first, second)
    return None


def returning_branch(body: "Body", node: Node) -> None:
    """The shorter side returns early."""
    test = body.fitted(lambda: body.value(node.args[0]))
    body.add()
    first, second = (body.block(block.replace(output=block.output[0]), returns=True) for block in node.blocks)
    if len(second) < len(first) or (len(second) == len(first) and _is_negative(test)):
        test, first, second = negated(test), second, first
    body.add(ast.If(test, first, []), *second)


def _local_function(body: "Body", name: str, parameters: list[str], block: Graph) -> ast.Name:
    """`naming.py` gives it the part of its name after the slash."""
    name = f"%{len(body.uses)}{id(block)}/{name}"
    body.statements.append(function(name, parameters, body.block(block, returns=True)))
    return ast.Name(name)


def _bare(block: Graph) -> Graph:
    return block.replace(output=block.output[0]) if len(block.output) == 1 else block


def _assigned(body: "Body", target: Any, value: ast.expr, is_bare: bool = False) -> None:
    is_used = any(body.uses[name] for name in target)
    body.add(
        assign(body.target(target[0] if is_bare and len(target) == 1 else target), value)
        if is_used
        else ast.Expr(value)
    )


def _traced_branch(body: "Body", node: Node) -> None:
    condition = body.named(node.args[0])
    body.add()
    if not any(block.nodes for block in node.blocks):
        for name, *sides in zip(node.target, *(block.output for block in node.blocks), strict=True):
            body.add(assign(ast.Name(name), call(Symbol("jnp.where"), condition, *map(body.value, sides))))
        return
    module = ["self"] * body.changes_state(node)
    sides = [
        _local_function(body, name, module, _bare(block))
        for name, block in zip(("if_true", "if_false"), node.blocks, strict=True)
    ]
    choice = call(Symbol("nnx.cond" if module else "jax.lax.cond"), condition, *sides, *map(ast.Name, module))
    _assigned(body, node.target, choice, is_bare=True)


def _for_each(body: "Body", node: Node) -> None:
    stack, initial, block, *each = node.args
    carried, given = block.inputs[: len(initial)], block.inputs[len(initial) :]
    for name, value in zip(carried, initial, strict=True):
        body.move([name], (value,))
    layers = body.access(stack.module)
    if each:
        columns = [_for_each_layer(body, values) for values in each]
        is_endless = any(isinstance(column, ast.Call) for column in columns)
        layers = call(Symbol("zip"), layers, *columns, strict=not is_endless)
    body.add()
    item = next((word for word in ("block", "stage", "expert") if word in stack.module[-1]), "layer")
    outer, body.layer = body.layer, ast.Name(f"%{id(node)}/{item}")
    target = ast.Tuple([body.layer, *map(ast.Name, given)]) if given else body.layer
    body.add(ast.For(target, layers, body.block(block, carried), [], lineno=0))
    body.layer = outer
    for result, name in zip(names(node.target), carried, strict=True):
        if body.uses[result]:
            body.move([result], (Ref(name),))


def _for_each_layer(body: "Body", values: tuple) -> ast.expr:
    for name in reads(values):
        body.named(Ref(name))
    texts = list(map(repr, values))
    period = next(n for n in range(1, len(values) + 1) if texts[n:] == texts[: len(texts) - n])
    if period == len(values):
        return body.value(Items(values))
    return code("itertools.cycle(values)", values=body.value(Items(values[:period])))


def _loop(body: "Body", node: Node) -> None:
    count, going, initial, block = node.args
    index, *carried = block.inputs
    for name, value in zip(carried, initial, strict=True):
        body.move([name], (value,))
    goes_on, condition = block.output[0], f"%{id(node)}/going"
    always = going is True and goes_on is True
    if not always:
        body.move([condition], (going,))
    turns = code("itertools.count()") if count is None else body.fitted(lambda: code("range(n)", n=body.value(count)))
    body.add()
    inside = body.block(block.replace(output=block.output[always:]), [condition, *carried][always:])
    if count is None and not body.uses[index]:
        body.add(ast.While(code("True") if always else ast.Name(condition), inside, []))
    else:
        check = [] if always else [ast.If(negated(ast.Name(condition)), [ast.Break()], [])]
        body.add(ast.For(body.target(index), turns, [*check, *inside] or [statement("pass")], [], lineno=0))
    for result, name in zip(names(node.target), carried, strict=True):
        if body.uses[result]:
            body.move([result], (Ref(name),))


def _traced_loop(body: "Body", node: Node) -> None:
    count, going, initial, block = node.args
    for leaf in leaves((count, going, initial)):
        body.named(leaf)
    body.add()
    turn = block.replace(output=(block.output[0], tuple(block.output[1:])))
    module = ["self"] * body.changes_state(node)
    step = _local_function(body, "step", [*module, *block.inputs], turn)
    options = {} if count is None else {"limit": body.value(count)}
    options |= {"module": code("self")} if module else {}
    _assigned(body, node.target, call(Symbol("F.while_loop"), step, *map(body.value, (going, initial)), **options))


def _custom_gradient(body: "Body", node: Node) -> None:
    *lists, block = node.args
    for name in reads(tuple(lists)):
        body.named(Ref(name))
    backward = _local_function(body, "backward", list(block.inputs), block.replace(output=Items(block.output)))
    values: list[Argument] = [body.value(Items(each)) for each in lists]
    _assigned(body, node.target, call(Symbol("F.with_custom_vjp"), *values, backward))


def tidied(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Once values have names, some assignments do nothing, and some branches are then empty."""
    result: list[ast.stmt] = []
    for each in statements:
        if isinstance(each, ast.If | ast.For | ast.While | ast.FunctionDef):
            each.body = tidied(each.body)
        if isinstance(each, ast.If):
            each.orelse = tidied(each.orelse)
            if not each.body or (each.orelse and _is_negative(each.test)):
                each.test, each.body, each.orelse = negated(each.test), each.orelse, each.body
            result += [each] if each.body else []
        elif isinstance(each, ast.Assign):
            result += _without_idle_moves(each)
        else:
            if hasattr(each, "body"):
                each.body = each.body or [statement("pass")]
            result.append(each)
    return result


def _without_idle_moves(assignment: ast.Assign) -> list[ast.stmt]:
    (target,), value = assignment.targets, assignment.value
    is_parallel = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts)
    pairs = list(zip(target.elts, value.elts, strict=True)) if is_parallel else [(target, value)]  # type: ignore[attr-defined]
    pairs = [(name, new) for name, new in pairs if not isinstance(name, ast.Name) or ast.dump(name) != ast.dump(new)]

    def is_read_later(position: int) -> bool:
        later = nodes_in([new for _, new in pairs[position + 1 :]])
        return any(
            isinstance(node, ast.Name) and node.id == getattr(pairs[position][0], "id", node.id) for node in later
        )

    if any(map(is_read_later, range(len(pairs)))):
        return [assign(*(ast.Tuple(list(side)) for side in zip(*pairs, strict=True)))]
    return [assign(*pair) for pair in pairs]


BLOCKS = {
    "if": _branch,
    "cond": _traced_branch,
    FOR_EACH: _for_each,
    "loop": _loop,
    "while_loop": _traced_loop,
    "custom_gradient": _custom_gradient,
}
