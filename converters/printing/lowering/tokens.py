"""Given `inputs_embeds`, a converted model makes up ids, of which most code reads only the shape.

The written code reads that from whichever of the two it was given.
"""

from converters.graph.builder import KEEP, Builder, fresh, rewrite
from converters.graph.nodes import Argument, Graph, Items, Node, Ref, reads, substitute

_IDS, _EMBEDDINGS = Ref("input_ids"), Ref("inputs_embeds")


def without_made_up_ids(graph: Graph, keeps_check: bool) -> Graph:
    """With `keeps_check`, a call that has neither input still raises."""
    tests = {
        Ref(str(node.target)): node.args[0] for node in graph.nodes if node.op == "__is__" and node.args[1] is None
    }
    defaults = [node for node in graph.nodes if node.op == "if" and isinstance(node.target, str)]
    making = next((x for x in defaults if tests.get(x.args[0]) == _IDS and _EMBEDDINGS.name in reads(x)), None)
    if making is None:
        return graph
    ids, tokens = Ref(str(making.target)), Ref(fresh("tokens"))
    lengths = [Ref(str(node.target)) for node in graph.nodes if node.op == "size" and node.args == (ids, 1)]

    def without_reshape(b: Builder, node: Node) -> Argument:
        """They always have two axes."""
        is_idle = node.op in ("view", "reshape") and node.args[0] == ids and len(node.args[1]) == 2
        return ids if is_idle and node.args[1][0] == -1 and node.args[1][1] in lengths else KEEP

    def rule(b: Builder, node: Node) -> Argument:
        if node.op == "size" and node.args[0] == ids and len(node.args) == 2:
            return b.size(tokens, node.args[1] % 2)
        if node.op == "expand_as" and node.args[1] == ids:
            return b.expand(node.args[0], Items((b.size(tokens, 0), b.size(tokens, 1))))
        if node.op == "check_length" and node.args[1] == ids:
            return b.check_length(node.args[0], b.size(tokens, 1), *node.args[2:])
        if node.op == "check_sizes":
            return b.add_node(substitute(node, lambda leaf: tokens if leaf == ids else leaf))
        if node.op == "if" and tests.get(node.args[0]) == _EMBEDDINGS:
            embedding = substitute(node.args[1], lambda leaf: _IDS if leaf == ids else leaf)
            return b.emit("if", node.args[0], embedding, node.args[2]) if embedding != node.args[1] else KEEP
        return KEEP

    choice = Node("if", (making.args[0], Graph((), (), _EMBEDDINGS), Graph((), (), _IDS)), {}, tokens.name)
    position = graph.nodes.index(making) + 1
    rest = rewrite(rewrite(graph.replace(nodes=graph.nodes[position:]), without_reshape), rule, blocks=True)
    if ids.name in reads(rest):  # as where the positions follow from the padding token
        return graph
    return rest.replace(nodes=(*graph.nodes[: position - (not keeps_check)], choice, *rest.nodes))
