"""The front end's last step. It takes out what is PyTorch's own, so that the passes need not know of it."""

from converters.common.caveats import Caveat
from converters.frontends.torch.fast_paths import expand_fast_paths
from converters.frontends.torch.modes import COUNTER, follow_modes
from converters.frontends.torch.packed import lower_packed
from converters.frontends.torch.scripted_layers import replace_scripted_layers
from converters.frontends.torch.shared import is_standard_class
from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.dataflow import argument, with_argument
from converters.graph.nodes import Argument, Node, Training
from converters.graph.units import Unit

_NO_MOMENTUM = (
    "the file gives this batch norm a momentum of 0, which is also how PyTorch records `momentum=None`. Its "
    "statistics will not move in training. Convert the live module, or call `model.set_attributes(momentum=0.9)`."
)


def lower(root: Unit, *, fuse: bool, static_batchnorm: bool) -> None:
    for tensor in root.tensors:
        tensor.is_counter = tensor.name.endswith(COUNTER)
    for unit in root.units():
        unit.is_standard = is_standard_class(unit.kind)
        unit.is_list |= unit.is_standard and unit.class_name in ("Sequential", "ModuleList")
        if unit.is_standard and unit.class_name == "MultiheadAttention":
            unit.attention.dropout_rate = unit.settings.get("dropout", 0.0)
        unit.methods = {name: rewrite(graph, _one_batch_norm, blocks=True) for name, graph in unit.methods.items()}
    expand_fast_paths(root)
    replace_scripted_layers(root, fuse)
    for unit in root.units():
        unit.methods = {name: lower_packed(graph) for name, graph in unit.methods.items()}
    assert root.source is not None
    root.source = root.source.with_notes(blind_spots=follow_modes(root))

    for path, unit in root.walk():
        if root.settings.get("is_live"):
            _apply_norm_settings(unit, static_batchnorm)
        elif not static_batchnorm and "momentum" not in unit.settings and _has_no_momentum(unit):
            root.caveats.append(Caveat((".".join(path),), _NO_MOMENTUM))


def _one_batch_norm(b: Builder, node: Node) -> Argument:
    """A decomposed program has `native_batch_norm` under other names, some with fewer arguments."""
    match node.op, node.args:
        case "_native_batch_norm_legit", [x, weight, bias, training, momentum, eps]:
            return b.native_batch_norm(x, weight, bias, None, None, training, momentum, eps, into=node.target)
        case "_native_batch_norm_legit", _:
            return b.native_batch_norm(*node.args, into=node.target)
        case "_native_batch_norm_legit_no_training", [*tensors, momentum, eps]:
            return b.native_batch_norm(*tensors, False, momentum, eps, into=node.target)
    return KEEP


def _has_no_momentum(unit: Unit) -> bool:
    norms = (node for graph in unit.methods.values() for node in graph.walk() if node.op == "batch_norm")
    return unit.is_standard and any(
        argument(node, "momentum") == 0 and isinstance(argument(node, "training"), Training) for node in norms
    )


def _apply_norm_settings(unit: Unit, static_batchnorm: bool) -> None:
    """A live batch norm is captured in eval mode, where two of its settings leave no trace."""

    def rule(b: Builder, node: Node) -> Argument:
        if node.op != "batch_norm" or not isinstance(argument(node, "training"), Training):
            return KEEP
        if not unit.settings["track_running_stats"]:
            return b.add_node(with_argument(node, "momentum", 0.0))
        # A subclass keeps its own code, but that of a cumulative average reads the count, so it is never captured.
        is_cumulative = unit.settings["momentum"] is None and argument(node, "momentum") == 0
        if COUNTER not in unit.members or not (unit.is_standard or is_cumulative):
            return KEEP
        node = with_argument(node, "batches", unit.members[COUNTER])
        return b.add_node(with_argument(node, "momentum", None) if unit.settings["momentum"] is None else node)

    if "track_running_stats" in unit.settings and not static_batchnorm:
        unit.methods = {name: rewrite(graph, rule, blocks=True) for name, graph in unit.methods.items()}
