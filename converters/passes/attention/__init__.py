"""Recovers `MultiHeadAttention` from products and a softmax, or from `scaled_dot_product_attention`.

That is only for a framework's own attention layer, and for a flat graph, whose projections are no modules.

1. `candidate.py` starts at each softmax, and follows the data back to three projections and on to the second product.
2. `proof.py` checks that the steps between those split and join the heads as the fused layer does.
3. This file checks that nothing else depends on the tensors in between, and puts a call of the layer in their place.

Any step may raise `Mismatch`. The source's operators then stay, and `fusing.py` makes one node of their core.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from converters.graph.builder import Builder, fresh
from converters.graph.dataflow import Dataflow, is_pure, is_stored, prune
from converters.graph.layers import stored_like
from converters.graph.nodes import Argument, Callee, Graph, Items, Node, Ref, Training, names, reads, substitute
from converters.graph.placement import Placement
from converters.graph.units import Binding, Layer, Tensor, Unit
from converters.ops.registry import pure_form
from converters.ops.spelled_attention import SOFTMAXES
from converters.passes.attention.candidate import Candidate, Projection, dropout_rate, find_candidate, projection
from converters.passes.attention.core import FUSED, Mismatch, data_users, operand, require
from converters.passes.attention.proof import Proof, Trial, prove
from fusedops import MultiHeadAttention

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")


class Match(NamedTuple):
    candidate: Candidate
    trials: list[Trial]
    out: Projection | None
    region: list[Node]
    """The nodes that the layer stands for, in order. The last gives its output."""
    weights: Node | None
    """The node that gives the attention weights, if anything else reads them."""

    @property
    def proof(self) -> Proof:
        return self.trials[0].proof


def recover_attention(graph: Graph, unit: Unit, placement: Placement) -> Graph:
    flow, replacements, replaced = Dataflow(graph), dict[Node, Sequence[Node]](), set[Node]()
    for anchor in (node for node in graph.nodes if node.op in (*SOFTMAXES, FUSED)):
        try:
            match = _match(flow, anchor, unit)
            require(replacements.keys().isdisjoint(match.region))
            replacements |= _fuse(flow, match, unit, placement)
            replaced.update(new for node in match.region[:-1] for new in replacements.get(node, [node]))
        except Mismatch as mismatch:
            unit.attention.why_no_layer[anchor.target] = str(mismatch) or "other code uses its weights or its tensors"
    nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]
    # What else reads a tensor from inside the attention keeps the nodes that make it.
    return prune(graph.replace(nodes=tuple(nodes)), replaced)


@contextlib.contextmanager
def _because(reason: str) -> Iterator[None]:
    try:
        yield
    except Mismatch as mismatch:
        raise Mismatch(reason) from mismatch


def _match(flow: Dataflow, anchor: Node, unit: Unit) -> Match:
    with _because("it has more than linear layers, plain masks and views around it, such as a rotary embedding"):
        found = find_candidate(flow, anchor)
    with _because("the source has layers of its own there"):
        require(unit.is_standard or not any(node.op == "call" for node in found.nodes))
    with _because("its scale, widths or heads differ from those of PyTorch's layer"):
        trials = prove(flow, found, unit.shapes)
    proof = trials[0].proof
    # A standard layer pads its masks so that they leave the appended keys visible. Other code might not.
    if proof.learned_rows or proof.add_zero_attn:
        require(not found.is_causal and (unit.is_standard or not found.masks))
    # A tensor that is cut up must go into the layer whole, or the rest of it would be lost.
    pieces = collections.Counter(piece.tensor for piece in {*proof.weights, *proof.biases} if piece)
    require(all(pieces[piece.tensor] == piece.part.pieces for piece in (*proof.weights, *proof.biases) if piece))

    views = found.after[: found.after.index(proof.joined) + 1] if proof.joined in found.after else []
    out = _output_projection(flow, proof)
    region = sorted({*found.nodes, *views, *([out.node] if out else [])}, key=flow.position.__getitem__)
    require(isinstance(region[-1].target, str) and not flow.writes_between(region[0], region[-1], region))
    for node in region:
        if pure_form(node.op) != node.op:  # it writes to its operand, which nothing else may then read
            maker = flow.producer(operand(node))
            require(maker and data_users(flow, maker) == [node] and maker.target not in flow.returned)

    # The layer can return the attention weights too, but only to nodes that come after it.
    weights = found.middle[-1] if found.middle else None
    others = [user for user in data_users(flow, weights) if user is not found.second_product] if weights else []
    is_read = others or (weights and weights.target in flow.returned)
    require(all(flow.position[user] > flow.position[region[-1]] for user in others))
    return Match(found, trials, out, region, weights if is_read else None)


def _output_projection(flow: Dataflow, proof: Proof) -> Projection | None:
    users = data_users(flow, proof.joined)
    out = projection(users[0]) if len(users) == 1 and proof.joined.target not in flow.returned else None
    if out is None or not (isinstance(out.weight, Tensor) and is_stored(out.bias)):
        return None
    fits = out.weight.array.shape == (proof.width,) * 2 and (out.bias is None or out.bias.array.shape == (proof.width,))
    return out if fits else None


def _layer(match: Match, unit: Unit, batch_first: bool) -> Layer:
    proof, bindings = match.proof, []
    for index, branch in enumerate(match.candidate.branches):
        owner, weight, bias = _PROJECTIONS[index], proof.weights[index], proof.biases[index]
        bindings.append(Binding("weight", weight.tensor, owner, weight.part, branch.projection.inputs_first))
        if bias:
            bindings.append(Binding("bias", bias.tensor, owner, bias.part))
    if out := match.out:
        bindings.append(Binding("weight", out.weight, "out_proj", inputs_first=out.inputs_first))
        bindings.append(Binding("bias", out.bias, "out_proj"))
    bindings += [Binding(slot, row) for slot, row in zip(("bias_k", "bias_v"), proof.learned_rows, strict=False)]
    kdim, vdim = (match.trials[0].probe.assumed[branch.projection.x][2] for branch in match.candidate.branches[1:])
    return Layer.of(
        MultiHeadAttention,
        *bindings,
        embed_dim=proof.width,
        num_heads=proof.heads,
        kdim=kdim,
        vdim=vdim,
        add_bias_kv=bool(proof.learned_rows),
        add_zero_attn=proof.add_zero_attn,
        dropout_rate=match.candidate.dropout_rate or unit.attention.dropout_rate,
        batch_first=batch_first,
        **stored_like(proof.weights[0].tensor),
    )


def _swaps_first_two(node: Node | None) -> bool:
    return node is not None and node.op == "transpose" and node.args[1:] in ((0, 1), (1, 0))


def _fuse(flow: Dataflow, match: Match, unit: Unit, placement: Placement) -> dict[Node, Sequence[Node]]:
    """Makes the layer, and returns the nodes to put in the place of others."""
    proof, inputs = match.proof, [branch.projection.x for branch in match.candidate.branches]
    # A standard layer turns a batch-first input round first. Ours takes it as it is.
    is_turned = unit.is_standard and all(_swaps_first_two(flow.producer(x)) for x in inputs)
    inputs = [flow.producer(x).args[0] for x in inputs] if is_turned else inputs  # type: ignore[union-attr]
    home = placement.fused(unit, _layer(match, unit, proof.batch_first != is_turned), "attention")
    if home is None:
        raise Mismatch

    def fused(b: Builder) -> tuple[Argument, ...]:
        appended, mask = bool(proof.learned_rows) + proof.add_zero_attn, None
        for found, heads in zip(match.candidate.masks, proof.mask_heads, strict=True):
            term = b.emit("fusedops.scores_mask", found.mask, found.form, heads, appended)
            mask = term if mask is None else b.add(mask, term)
        options = ({"attn_mask": mask} if mask else {}) | ({"is_causal": True} if match.candidate.is_causal else {})
        if match.weights:
            output, weights = b.call(
                Callee(home), *inputs, **options, return_weights=True, average_weights=False, into=2
            )
            rest = [b.flatten(weights, 0, 1) if proof.weights_rank == 3 else weights]
        else:
            output, rest = b.call(Callee(home), *inputs, **options), []
        output = b.transpose(output, 0, 1) if proof.is_swapped != is_turned else output
        return b.flatten(output, 0, 1) if proof.is_flat else output, *rest

    last, b = match.region[-1], Builder()
    replacements = _sizes_from_inputs(flow, match) if unit.is_standard else {}
    targets = [str(last.target)]
    if match.weights:
        # The layer's weights take over the name, and whatever read it before the layer reads a copy under another.
        targets.append(name := str(match.weights.target))
        old = fresh()
        for node in (match.weights, *flow.users(match.weights)):
            if flow.position[node] < flow.position[last] and node not in replacements:
                renamed = substitute(node, lambda leaf: Ref(old) if leaf == Ref(name) else leaf)
                replacements[node] = [renamed.replace(target=old) if node is match.weights else renamed]
    if unit.is_standard:
        b.identity(fused(b), into=tuple(targets))
    else:
        # Code that we do not know may mean something else at another rank, so the source's own nodes stay for that.
        fits, then = b.emit("fusedops.has_shapes", *_expected_shapes(match.trials)), Builder()
        results = fused(then)
        b.emit("if", fits, then.graph((), results), _original(flow, match, targets), into=tuple(targets))
    return replacements | {last: b.nodes}


def _expected_shapes(trials: Sequence[Trial]) -> tuple[Items, tuple]:
    """The tensors that the proof took shapes for. A size is a number, or a name if it differed between trials."""
    first, second = (trial.probe.assumed for trial in trials)
    patterns = (zip(first[ref], second[ref], strict=True) for ref in first)
    return Items(first), tuple(tuple(a if a == b else f"size {a}" for a, b in pattern) for pattern in patterns)


def _original(flow: Dataflow, match: Match, targets: Sequence[str]) -> Graph:
    """A copy of the region, and of the sizes that it computes from its own tensors."""
    first, last = (flow.position[node] for node in (match.region[0], match.region[-1]))
    inner, nodes = set[str](), []
    for node in flow.graph.nodes[first : last + 1]:
        if node in match.region or (is_pure(node) and inner.intersection(reads(node))):
            if (rate := dropout_rate(node)) is not None:
                node = Node("fusedops.dropout", (operand(node), rate, Training()), {}, node.target)
            nodes.append(node)
            inner.update(names(node.target))
    rename = functools.cache(fresh)
    graph = prune(Graph((), tuple(nodes), tuple(map(Ref, targets))))
    return substitute(graph, lambda x: Ref(rename(x.name)) if isinstance(x, Ref) and x.name in inner else x, rename)


def _sizes_from_inputs(flow: Dataflow, match: Match) -> dict[Node, Sequence[Node]]:
    """Takes from the inputs each size that was taken from a tensor now inside the layer."""
    proof, replacements = match.proof, dict[Node, Sequence[Node]]()
    query, key, _ = (branch.projection.x for branch in match.candidate.branches)
    axes = (query, int(not proof.batch_first)), (query, int(proof.batch_first)), (key, int(proof.batch_first))
    for node in (user for inner in match.region[:-1] for user in flow.users(inner) if user.op == "size"):
        with contextlib.suppress(Mismatch):
            a, b = (trial.probe.scalar(Ref(str(node.target))) for trial in match.trials)
            builder = Builder()
            for axis, first, second in zip(axes, *(trial.sizes for trial in match.trials), strict=True):
                if a == b:
                    builder.identity(a, into=node.target)
                elif a - first == b - second:
                    builder.add(builder.size(*axis), a - first, into=node.target)
                if builder.nodes:
                    replacements[node] = builder.nodes
                    break
    return replacements
