"""Rewrites the stored graphs so that each node is one expression of JAX. Importing this registers the rules."""

from converters.printing.lowering import attention, layout, numbers, tensors
from converters.printing.lowering.aliases import check_aliases
from converters.printing.lowering.methods import Lowering
from converters.printing.lowering.outlining import outline
from converters.printing.lowering.preparing import prepare
from converters.printing.lowering.selections import warn_of_selections
from converters.printing.parts import Tree

__all__ = ["attention", "layout", "lower", "numbers", "tensors"]


def lower(tree: Tree) -> Lowering:
    check_aliases(tree)
    prepare(tree)
    outline(tree, tree.top)
    lowering = Lowering(tree)
    warn_of_selections(lowering)
    return lowering
