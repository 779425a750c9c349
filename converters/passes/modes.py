"""Makes a recorded graph follow `train()` and `eval()`. A trace holds only the mode that it was made in."""

import warnings

from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.dataflow import arguments, number
from converters.graph.nodes import Argument, Node, Training, leaves
from converters.graph.units import Tensor, Unit
from converters.ops.recurrent import CELLS
from converters.ops.registry import pure_form
from converters.passes.placement import Placement

_NORMS = ("batch_norm", "instance_norm")
_FLAGS = {
    **dict.fromkeys(("dropout", "feature_dropout", "alpha_dropout"), 2),
    **dict.fromkeys(CELLS, 6),
    **dict.fromkeys(_NORMS, 5),
}
"""Where each operator has its argument for training."""


def _flag(node: Node) -> Argument:
    position = _FLAGS.get(pure_form(node.op), len(node.args))
    return node.args[position] if position < len(node.args) else None


def _with_flag(b: Builder, node: Node, flag: Argument) -> Argument:
    position = _FLAGS[pure_form(node.op)]
    return b.emit(node.op, *node.args[:position], flag, *node.args[position + 1 :], **node.kwargs)


def _trains(node: Node) -> bool:
    """Whether it was recorded as in training. A norm without statistics always is."""
    if node.op == "scaled_dot_product_attention":
        return bool(number(arguments(node)["dropout_p"]))
    return _flag(node) is True and (node.op not in _NORMS or node.args[3] is not None)


def _was_training(root: Unit) -> bool:
    if "training" in root.settings:
        return root.settings["training"]
    # An export does not say, but PyTorch's own layers follow the mode. Other code may do as it likes.
    witnesses = [unit for unit in root.units() for graph in unit.methods.values() if any(map(_trains, graph.nodes))]
    if any(unit.is_stock for unit in witnesses):
        return True
    if witnesses:
        warnings.warn(
            "This model has dropout or batch statistics that stay on after `eval()`. If it was exported in training "
            "mode, export it again in eval mode.",
            stacklevel=5,
        )
    return False


def follow_modes(root: Unit, placement: Placement, static_batchnorm: bool) -> None:
    was_training = _was_training(root)

    def is_counter(tensor: Argument) -> bool:
        return isinstance(tensor, Tensor) and tensor.name.endswith("num_batches_tracked")

    def has_counter(tensor: Argument) -> bool:
        owners = placement.owners.get(tensor, ())
        return any(owner.is_stock or "num_batches_tracked" in owner.members for owner in owners)

    for unit in root.units():
        is_recorded = not any(isinstance(leaf, Training) for leaf in leaves(tuple(unit.methods.values())))

        def rule(b: Builder, node: Node, unit: Unit = unit, is_recorded: bool = is_recorded) -> Argument:
            flag = _flag(node)
            # A flag that differs from the model's mode was set on purpose, as for dropout that is always on.
            follows = is_recorded and isinstance(flag, bool) and (unit.is_stock or flag == was_training)
            if node.op == "add_" and is_recorded and is_counter(node.args[0]):
                return node.args[0]
            if node.op == "scaled_dot_product_attention" and is_recorded and was_training:
                given = arguments(node)
                return (
                    b.emit(node.op, *node.args, **{**node.kwargs, "train": Training()}) if given["dropout_p"] else KEEP
                )
            if node.op not in _NORMS:
                return _with_flag(b, node, Training()) if follows else KEEP
            if not isinstance(mean := node.args[3], Tensor):
                return KEEP
            if static_batchnorm and node.op == "batch_norm":
                return _with_flag(b, node, False)
            if isinstance(flag, Training) or (isinstance(flag, bool) and has_counter(mean)) or (follows and flag):
                return _with_flag(b, node, Training("use_running_average"))
            return KEEP

        unit.methods = {name: rewrite(graph, rule, blocks=True) for name, graph in unit.methods.items()}
