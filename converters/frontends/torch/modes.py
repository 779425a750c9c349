"""Makes a recorded graph follow `train()` and `eval()`.

A trace or an export holds only the mode that it was made in: each `self.training` has become True or False. This finds
the flags that came from `self.training`, and puts `Training` in their place. Scripted code has its own,
and so has a live module that was captured in both modes.
"""

import functools

from converters.common.caveats import Caveat
from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.dataflow import argument, number, operator_of, with_argument
from converters.graph.nodes import Argument, Node, Training, leaves
from converters.graph.units import Tensor, Unit

COUNTER = "num_batches_tracked"
_ATTENTION = "scaled_dot_product_attention"

_FROM_EVAL_MODE = (
    "Recorded in eval mode, so it lacks any code under `if self.training`, attention dropout and custom gradients. To "
    "keep those, convert the live module."
)
_FROM_TRAINING = (
    "Recorded in training mode, so code under `if self.training` also runs after `eval()`, and it lacks any custom "
    "gradients. To get both modes, convert the live module."
)
_ALWAYS_ON = (
    "it has dropout or batch statistics that stay on after `eval()`. If the model was exported in training mode, "
    "export it again in eval mode, or convert the live module."
)


def follow_modes(root: Unit) -> str:
    """Returns a line on what such a recording cannot know."""
    was_training = _was_training(root)
    # The statistics of a norm layer follow the mode, whichever code passes them to the operator.
    layer_statistics = {
        member
        for unit in root.units()
        if unit.is_standard or COUNTER in unit.members
        for member in unit.members.values()
    }
    for unit in root.units():
        unit.knows_modes |= any(isinstance(leaf, Training) for leaf in leaves(tuple(unit.methods.values())))
        rule = functools.partial(_follow_mode, unit, was_training, layer_statistics)
        unit.methods = {name: rewrite(graph, rule, blocks=True) for name, graph in unit.methods.items()}
    has_mode = "training" in root.settings  # an export and a frozen script have none
    if root.settings.get("is_live") or (root.knows_modes and has_mode):
        return ""
    line = _FROM_TRAINING if was_training else _FROM_EVAL_MODE
    return f"{line} A trace also does not record `no_grad`." if has_mode else line


def _follow_mode(unit: Unit, was_training: bool, layer_statistics: set, b: Builder, node: Node) -> Argument:
    is_recorded = not unit.knows_modes
    if node.op == "add_" and is_recorded and isinstance(node.args[0], Tensor) and node.args[0].is_counter:
        return node.args[0]  # a graph from training mode would count batches in eval mode too
    operator = operator_of(node)
    if operator is None or operator.mode_flag is None:
        return KEEP

    flag = argument(node, operator.mode_flag)
    if not is_recorded:
        # Dropout that is never on keeps its layer, at a rate of zero.
        is_off = node.op in ("dropout", "dropout_") and flag is False
        return b.emit(node.op, node.args[0], 0.0, Training()) if is_off else KEEP

    # A flag that differs from the model's mode was set on purpose, as for dropout that is always on.
    follows = isinstance(flag, bool) and (unit.is_standard or flag == was_training)
    if node.op == _ATTENTION:
        # PyTorch has no flag here. Its callers pass a rate of zero in eval mode.
        follows = was_training and bool(argument(node, "dropout_p"))
    elif operator.statistics:
        mean = argument(node, operator.statistics[0])
        if not isinstance(mean, Tensor) or not isinstance(flag, bool):
            return KEEP
        # Other code that passes False may mean frozen statistics, so only a True is taken for the mode.
        follows = mean in layer_statistics or (follows and flag)
    return b.add_node(with_argument(node, operator.mode_flag, Training())) if follows else KEEP


def _was_training(root: Unit) -> bool:
    if "training" in root.settings:
        return root.settings["training"]
    # An export does not say, but PyTorch's own layers follow the mode. Other code may do as it likes.
    witnesses = [unit for unit in root.units() for graph in unit.methods.values() if any(map(_trains, graph.nodes))]
    if any(unit.is_standard for unit in witnesses):
        return True
    root.caveats += [Caveat((".".join(path),), _ALWAYS_ON) for path, unit in root.walk() if unit in witnesses]
    return False


def _trains(node: Node) -> bool:
    """Whether the node shows that it was recorded in training mode."""
    operator = operator_of(node)
    if operator is None or operator.mode_flag is None:
        return False
    if node.op == _ATTENTION:
        return bool(number(argument(node, "dropout_p")))
    if operator.statistics and argument(node, operator.statistics[0]) is None:
        return False  # a norm without statistics passes True in both modes
    return argument(node, operator.mode_flag) is True
