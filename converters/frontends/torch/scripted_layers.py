"""Replaces the scripted code of PyTorch's own layers, which is mostly checks and branches, by what it means."""

from collections.abc import Callable, Sequence

from converters.frontends.torch.modes import COUNTER
from converters.frontends.torch.packed import emit_packed
from converters.graph.builder import Builder
from converters.graph.layers import recurrent_layer, stored_like
from converters.graph.nodes import Argument, Callee, Graph, Items, Ref, Training
from converters.graph.placement import Placement
from converters.graph.units import Binding, Layer, Tensor, Unit
from fusedops import MultiHeadAttention

Body = Callable[..., Argument]
"""Emits the code of `forward`, given a builder and the inputs."""


def _batch_norm(unit: Unit, placement: Placement) -> Body | None:
    tensors = [unit.members.get(name) for name in ("weight", "bias", "running_mean", "running_var")]
    momentum, eps, counter = unit.settings.get("momentum"), unit.settings["eps"], unit.members.get(COUNTER)
    if not unit.settings["track_running_stats"]:
        return None
    if momentum is not None:
        return lambda b, x: b.batch_norm(x, *tensors, Training(), momentum, eps)
    if not isinstance(counter, Tensor):
        return None
    return lambda b, x: b.batch_norm(x, *tensors, Training(), None, eps, batches=counter)


def _transposed_convolution(unit: Unit, placement: Placement) -> Body | None:
    calls = (node for other in placement.root.units() for graph in other.methods.values() for node in graph.walk())
    if any(node.op == "call" and node.args[0].module is unit and any(node.args[2:]) for node in calls):
        return None  # it is given an `output_size`
    settings = [Items(unit.settings[name]) for name in ("stride", "padding", "dilation", "output_padding")]
    weights = unit.members["weight"], unit.members.get("bias")
    return lambda b, x, _: b.convolution(x, *weights, *settings[:3], True, settings[3], unit.settings["groups"])


def _recurrent(unit: Unit, placement: Placement) -> Body | None:
    settings = [unit.settings[name] for name in ("bias", "num_layers", "dropout", "bidirectional", "batch_first")]
    params = [member for member in unit.members.values() if isinstance(member, Tensor)]
    layer = recurrent_layer(unit.settings["mode"].lower(), params, *settings)
    if any(unit.members.get(binding.slot) is not binding.tensor for binding in layer.bindings):
        return None
    home = placement.fused(unit, layer, unit.class_name.lower())
    return None if home is None else lambda b, x, state: b.call(Callee(home), x, state)


def _on_packed_sequences(unit: Unit) -> Body:
    """The overload of a recurrent layer for a `PackedSequence`. Its state comes and goes in the batch's own order."""
    settings, op = unit.settings, unit.settings["mode"].lower()
    params = Items(member for member in unit.members.values() if isinstance(member, Tensor))
    options = [settings["bias"], settings["num_layers"], settings["dropout"], Training(), settings["bidirectional"]]
    cells = settings["num_layers"] * (1 + settings["bidirectional"])
    widths = [settings["proj_size"] or settings["hidden_size"], settings["hidden_size"]][: 1 + (op == "lstm")]

    def reordered(b: Builder, parts: Sequence[Argument], order: Argument) -> tuple[Argument, ...]:
        moving = Builder()
        moved = tuple(moving.index_select(part, 1, order) for part in parts)
        as_they_are = Builder().graph((), tuple(parts))
        return b.emit("if", b.emit("__is__", order, None), as_they_are, moving.graph((), moved), into=len(parts))

    def body(b: Builder, packed: Argument, state: Argument) -> Argument:
        data, batch_sizes, order, inverse = b.identity(packed, into=4)
        absent, given = Builder(), Builder()
        batch = absent.int(absent.emit("fusedops.count_sequences", batch_sizes))
        zeros = tuple(absent.zeros(Items((cells, batch, width))) for width in widths)
        parts = reordered(given, given.identity(state, into=2) if op == "lstm" else [state], order)
        start = b.emit(
            "if", b.emit("__is__", state, None), absent.graph((), zeros), given.graph((), parts), into=len(widths)
        )
        hx = Items(start) if op == "lstm" else start[0]
        data, *final = emit_packed(b, op, data, batch_sizes, hx, params, *options, batch_first=settings["batch_first"])
        fields = ("data", "batch_sizes", "sorted_indices", "unsorted_indices")
        end = reordered(b, final, inverse)
        return b.named_tuple(
            "PackedSequence", fields, (data, batch_sizes, order, inverse)
        ), end if op == "lstm" else end[0]

    return body


def _attention(unit: Unit, placement: Placement) -> Body | None:
    settings, out = unit.settings, unit.children["out_proj"]
    own = [Binding(name, member) for name, member in unit.members.items() if isinstance(member, Tensor)]
    last = [Binding(name, member, owner="out_proj") for name, member in out.members.items()]  # type: ignore[arg-type]
    layer = Layer.of(
        MultiHeadAttention,
        *own,
        *last,
        **{name: settings[name] for name in ("embed_dim", "num_heads", "kdim", "vdim", "add_zero_attn", "batch_first")},
        add_bias_kv="bias_k" in unit.members,
        dropout_rate=settings["dropout"],
        **stored_like(last[0].tensor),
    )
    if (home := placement.fused(unit, layer, "attention")) is None:
        return None

    # `is_causal` is only a hint to PyTorch that `attn_mask` is causal.
    def body(b: Builder, *inputs: Argument) -> Argument:
        *sequences, padding, need_weights, mask, average, _is_causal = inputs
        call = {"attn_mask": mask, "key_padding_mask": padding}
        both, alone = Builder(), Builder()
        pair = both.call(Callee(home), *sequences, **call, return_weights=True, average_weights=average)
        output = alone.call(Callee(home), *sequences, **call)
        return b.emit("if", need_weights, both.graph((), pair), alone.graph((), (output, None)), into=2)

    return body


_PLAIN = {f"ConvTranspose{rank}d": (_transposed_convolution, 2) for rank in (1, 2, 3)}
_FUSED = {
    **{f"BatchNorm{rank}d": (_batch_norm, 1) for rank in (1, 2, 3)},
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (_recurrent, 2)),
    "MultiheadAttention": (_attention, 8),
}
"""For each class, its rule and the number of inputs of its `forward`."""


def replace_scripted_layers(root: Unit, fuse: bool) -> None:
    rules = _PLAIN | _FUSED if fuse else _PLAIN
    placement = Placement(root)
    for unit in root.units():
        if not (unit.is_standard and unit.settings.keys() & {"eps", "mode", "stride", "embed_dim"}):  # a trace has none
            continue
        packed = unit.methods.pop(_PACKED, None) if "mode" in unit.settings and unit is not root else None
        rule, arity = rules.get(unit.class_name, (None, 0))
        if unit.class_name.startswith("BatchNorm") and unit.settings.get("momentum") is None:
            rule, arity = _FUSED[unit.class_name]  # its own code cannot run under `jit`, and it stays an operator
        name = next((name for name in ("forward", "forward__0") if name in unit.methods), "")
        graph = unit.methods.get(name)
        is_all_there_is = len(unit.methods) == 1 or unit is root
        if rule and graph and len(graph.inputs) == arity and is_all_there_is and (body := rule(unit, placement)):
            unit.methods = {name: _with_body(graph, body)}
        if packed:
            unit.methods[_PACKED] = _with_body(packed, _on_packed_sequences(unit))


_PACKED = "forward__1"


def _with_body(graph: Graph, body: Body) -> Graph:
    b = Builder()
    return b.graph(graph.inputs, body(b, *map(Ref, graph.inputs)), **graph.defaults)
