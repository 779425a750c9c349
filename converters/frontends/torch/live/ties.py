"""Gives a live module the gradients that its own PyTorch computes on a tie, as at the bound of a `clamp`.

PyTorch 2.14 changed them. Our operators follow the earlier versions, and `ops/gradients.py` has the later forms.
"""

import functools
from collections.abc import Callable

import torch

from converters.frontends.patching import PatchFailed
from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.dataflow import argument, with_argument
from converters.graph.nodes import Argument, Node
from converters.graph.units import Unit
from converters.ops.registry import pure_form

_CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max")
_MARGIN_LOSSES = ("margin_ranking_loss", "hinge_embedding_loss", "cosine_embedding_loss", "triplet_margin_loss")


def _share_on_a_tie(function: Callable[..., torch.Tensor], other: float | torch.Tensor) -> float:
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return torch.autograd.grad(function(x, other), x)[0].item()


@functools.cache
def _splits_ties() -> bool:
    """Measures what PyTorch does, since a version's number says nothing of those that are still to come."""
    with torch.inference_mode(False):
        zero = torch.zeros((), device="cpu")
    shares = _share_on_a_tie(torch.clamp, 0.0), _share_on_a_tie(torch.clamp, zero), _share_on_a_tie(torch.fmax, zero)
    if shares not in ((1, 1, 1), (0, 0.5, 0.5)):
        raise PatchFailed(torch, "follow the gradient of `clamp` at its bounds")
    return shares != (1, 1, 1)


def follow_ties(root: Unit) -> None:
    for unit in root.units():
        unit.methods = {name: rewrite(graph, _as_this_torch, blocks=True) for name, graph in unit.methods.items()}


def _as_this_torch(b: Builder, node: Node) -> Argument:
    op = pure_form(node.op)
    if op not in (*_CLAMPS, "fmax", "fmin", *_MARGIN_LOSSES) or not _splits_ties():
        return KEEP
    if op in _MARGIN_LOSSES:
        losses = b.add_node(with_argument(node, "reduction", 0))
        target = argument(node, "target") if op == "hinge_embedding_loss" else None
        return b.emit("fusedops.reduce_margins", losses, argument(node, "reduction"), target)
    if op in _CLAMPS:
        x, *bounds = node.args
        name = "fusedops.clamp" if node.op == op else "fusedops.clamp_"
        return b.emit(name, x, *([None, *bounds] if op == "clamp_max" and bounds else bounds), **node.kwargs)
    return b.add_node(node.replace(op=f"fusedops.{op}"))
