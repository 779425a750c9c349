"""Keeps the rate of attention's dropout in a dropout layer, where users can change it."""

from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.dataflow import argument, number, with_argument
from converters.graph.nodes import Argument, Graph, Node, Rate, Training
from converters.graph.units import Layer, Unit
from converters.layers import Dropout


def with_rates_in_layers(graph: Graph, unit: Unit) -> Graph:
    def rule(b: Builder, node: Node) -> Argument:
        if node.op != "scaled_dot_product_attention" or not isinstance(argument(node, "train"), Training):
            return KEEP
        rate, holder = number(argument(node, "dropout_p")), unit.attention.rate_holder
        if holder is None and rate:
            holder = Unit("dropout", layer=Layer.of(Dropout, rate=rate))
            unit.adopt("dropout", holder)
        elif holder is not None and rate is not None:
            holder.layer = holder.layer or Layer.of(Dropout, rate=rate)
        else:
            return KEEP
        return b.add_node(with_argument(node, "dropout_p", Rate(holder)))

    return rewrite(graph, rule, blocks=True)
