"""Format 2 kept a step of generation as one flat graph beside the model. It becomes the root's graph for the cache."""

from typing import NamedTuple

from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.nodes import CACHED, Argument, Graph, Items, Node, Ref, canonical
from converters.graph.provenance import DecodingStep


class FlatStep(NamedTuple):
    """What format 2 stored as a `DecodingStep`."""

    graph: Graph | None = None
    context: tuple[str, ...] = ()
    cache_sizes: tuple[tuple[int, int, int, int], ...] = ()
    """For each layer, the number and the width of the heads of its keys, and then those of its values."""
    modules: tuple[tuple[str, str], ...] = ()
    failure: str = ""


def migrate(step: FlatStep, forward: Graph) -> tuple[DecodingStep, dict[str, Graph]]:
    """Today's record, and the methods to add to the root.

    The flat graph would ignore a replaced block. The record knows no modules, so `generate` checks each result against
    `forward`, and does without the cache after such an edit.
    """
    record = DecodingStep(context=step.context, failure=step.failure, takes_positions="position_ids" in forward.inputs)
    if step.graph is None:
        return record, {}

    # The graph reads the sizes of the arrays that it used to be given.
    b = Builder()
    batch, length = b.size(Ref("tokens"), 0), b.size(Ref("slots"), 0)
    pairs = [(sizes[:2], sizes[2:]) for sizes in step.cache_sizes]
    cache = (tuple(b.zeros(Items([batch, heads, length, depth])) for heads, depth in pair) for pair in pairs)
    given = {name: Ref(name) for name in ("tokens", "start", "context")} | {"cache": b.identity(tuple(cache))}

    def from_the_cache(b: Builder, node: Node) -> Argument:
        return b.emit("fusedops.cached", node.args[1]) if node.op == "fusedops.write_cache" else KEEP

    logits, _ = b.inline(rewrite(step.graph, from_the_cache), (), given)
    graph = b.graph(("tokens", "start", "slots", "context"), logits)
    return record, {f"{CACHED}forward": canonical(graph, keeps_stems=True)}  # so that two loads are equal
