"""Finds what a model does when a call leaves out an input, so that one capture serves calls with and without it."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import torch

from converters.frontends.torch import archives
from converters.frontends.torch.live.exporting import left_as_it_was, serialize
from converters.frontends.torch.live.inputs import tensors_of
from converters.frontends.transformers.patches import without_cache
from converters.frontends.transformers.running import Inputs, are_equal, parameters_of, run, try_to_run
from converters.frontends.transformers.stand_ins import FILL_VALUES, StandIn, ids_for, pad_token
from converters.graph.builder import Builder
from converters.graph.dataflow import prune
from converters.graph.nodes import Graph, Ref
from converters.graph.optional import Default, filled_with
from converters.ops.guards import GUARDS


def defaults_of(
    module: Any, graph: Graph, inputs: Inputs, labels: Collection[str], required: Inputs,
    stand_ins: Mapping[str, StandIn | None], packs: bool | None,
) -> dict[str, list[Default]]:  # fmt: skip
    """For the inputs of `graph` that may be left out, in the order in which to fill them in.

    `packs` is as `positions.packs_documents` finds it.
    """
    defaults = _decoder_defaults(module, required, inputs)
    for name in FILL_VALUES:
        if name not in inputs:
            defaults.pop(name, None)
        elif stand_in := stand_ins[name]:
            choices = [_standing_in(module, name, stand_in, inputs[name], required)]
            if name == "attention_mask" and packs is not False:  # no value of the mask keeps documents apart
                choices = [choices[0]._replace(if_omitted=("position_ids",)), _refusal(name)]
            defaults.setdefault(name, []).extend(choices)
        elif isinstance(inputs[name], torch.Tensor):
            defaults.setdefault(name, []).append(_refusal(name))

    # Any labels will do, as their loss is not returned. The graph may read its sizes from them.
    are_for_loss = _are_only_for_the_loss(module, inputs, labels)
    for name in labels:
        zeros = _filled(0, inputs[name], required, "decoder_input_ids", fixed=_fixed_axes(graph, name))
        defaults[name] = [zeros if are_for_loss else _refusal(name)]
    return defaults


def decoder_inputs_for(module: Any, inputs: Inputs) -> Inputs:
    """An example of `decoder_input_ids`, if `inputs` leave the model to make them from its labels.

    Captured without one, the model would always make them so, even for a call that has no labels.
    """
    labels, has_own = inputs.get("labels"), not inputs.keys().isdisjoint({"decoder_input_ids", "decoder_inputs_embeds"})
    if has_own or not isinstance(labels, torch.Tensor) or "decoder_input_ids" not in parameters_of(module):
        return {}
    if _are_only_for_the_loss(module, inputs, ["labels"]):
        return {}
    added = {"decoder_input_ids": labels.clamp(min=0)}
    required = {name: x for name, x in inputs.items() if name not in FILL_VALUES and name != "labels"}
    made = _decoder_defaults(module, required | added, {"labels": labels})
    if "decoder_attention_mask" in made and "decoder_attention_mask" not in inputs:
        added["decoder_attention_mask"] = torch.ones_like(labels)
    return added if made else {}


def _standing_in(module: Any, name: str, stand_in: StandIn, example: torch.Tensor, required: Inputs) -> Default:
    ids = ids_for(name)
    if stand_in is StandIn.UNPADDED:
        b = Builder()
        return Default(b.graph([ids], b.type_as(b.ne(Ref(ids), pad_token(module)), Ref(ids))))
    return _filled(FILL_VALUES[name], example, required, ids)


def _refusal(name: str) -> Default:
    b = Builder()
    message = (
        f"it needs `{name}`, because the source computes something else without it. Pass it, or convert the model "
        "with `load_model` and `example_kwargs` that leave it out."
    )
    return Default(b.graph((), b.emit("raise", message)))


def _are_only_for_the_loss(module: Any, inputs: Inputs, labels: Collection[str]) -> bool:
    if not labels:
        return True
    without_labels = try_to_run(module, {name: x for name, x in inputs.items() if name not in labels})
    if without_labels is None:
        return False
    with_zeros = try_to_run(module, inputs | {name: torch.zeros_like(inputs[name]) for name in labels})
    with_labels = try_to_run(module, inputs) if with_zeros is None else with_zeros
    if isinstance(without_labels, Mapping) and isinstance(with_labels, Mapping):
        return are_equal(list(without_labels.values()), [with_labels.get(name) for name in without_labels])
    expected = tensors_of(without_labels)
    return are_equal(expected, tensors_of(with_labels)[-len(expected) :])  # the loss comes first


def _fixed_axes(graph: Graph, name: str) -> list[int]:
    """Those of an input that have one size only, such as the classes of a label."""
    checks = (node.args for node in graph.nodes if node.op == "check_sizes")
    shapes = {label: shape for labels, _, shapes, *_ in checks for label, shape in zip(labels, shapes, strict=True)}
    return [axis for axis, size in enumerate(shapes.get(name, ())) if isinstance(size, int)]


def _filled(value: int, example: torch.Tensor, others: Inputs, preferred: str, fixed: Collection[int] = ()) -> Default:
    """Each size, but those of the `fixed` axes, follows an axis of another input that is as long in the examples."""
    names = sorted(others, key=lambda name: name != preferred)
    shapes = {name: others[name].shape for name in names if isinstance(others[name], torch.Tensor)}
    sizes: list[int | tuple[str, int]] = []
    for position, size in enumerate(example.shape):
        axes = [(name, axis) for name, shape in shapes.items() for axis in range(len(shape)) if shape[axis] == size]
        # The batch follows a batch, and two axes of a square image follow one each.
        unused = [axis for axis in axes if axis not in sizes and (axis[1] == 0) == (position == 0)]
        sizes.append(unused[0] if unused and position not in fixed else size)
    return filled_with(value, str(example.dtype).removeprefix("torch."), sizes)


def _decoder_defaults(module: Any, required: Inputs, inputs: Inputs) -> dict[str, list[Default]]:
    """An encoder-decoder shifts its labels to get its decoder's inputs, and some fall back on the encoder's."""
    defaults: dict[str, list[Default]] = {}
    if "decoder_input_ids" not in required:
        return defaults
    for_encoder = {name: x for name, x in required.items() if name != "decoder_input_ids"}
    for source in ("labels", "input_ids"):
        if source not in inputs:
            continue
        with contextlib.suppress(Exception):  # then the model cannot do without them either
            for name, graph in _record_decoder_inputs(module, for_encoder | {source: inputs[source]}, source).items():
                defaults.setdefault(name, []).append(Default(graph, (source,), ("decoder_input_ids",)))
    return defaults


class _ReachedDecoder(Exception):
    pass


def _record_decoder_inputs(module: Any, inputs: Inputs, source: str) -> dict[str, Graph]:
    """Exports the model's own code from the input `source` to the call of its decoder, with the encoder skipped."""
    encoder, decoder = module.get_encoder(), module.get_decoder()
    encoded: list[Any] = []
    with encoder.register_forward_hook(lambda _, args, output: encoded.append(output)):
        run(module, inputs)

    def stop(_: Any, args: tuple, kwargs: Inputs) -> None:
        given = dict(zip(["input_ids"], args, strict=False)) | kwargs
        names = [name for name in ("input_ids", "attention_mask") if given.get(name) is not None]
        raise _ReachedDecoder({f"decoder_{name}": given[name] for name in names})

    class UpToDecoder(torch.nn.Module):
        def forward(self, tokens: torch.Tensor) -> Any:
            try:
                module.forward(**inputs | {source: tokens, "encoder_outputs": encoded[0]})
            except _ReachedDecoder as reached:
                return reached.args[0]

    with left_as_it_was(module), without_cache(module):
        module.eval()
        with decoder.register_forward_pre_hook(stop, with_kwargs=True):
            free = dict.fromkeys(range(inputs[source].ndim), torch.export.Dim.AUTO)
            program = torch.export.export(UpToDecoder(), (inputs[source],), dynamic_shapes=[free])

    root = archives.translate(serialize(program))
    graph = _flattened(root.methods["forward"])
    *steps, result = (node for node in graph.nodes if node.op not in GUARDS)
    graphs = {name: prune(Graph(graph.inputs, tuple(steps), value)) for name, value in result.args[0]}
    return {name: _reading(source, graph) for name, graph in graphs.items()}


def _flattened(graph: Graph) -> Graph:
    b = Builder()
    for node in graph.nodes:
        if node.op != "call":
            b.nodes.append(node)
            continue
        callee = node.args[0]
        b.identity(b.inline(_flattened(callee.module.methods[callee.method]), node.args[1:], {}), into=node.target)
    return graph.replace(nodes=tuple(b.nodes))


def _reading(name: str, graph: Graph) -> Graph:
    b = Builder()
    return b.graph([name], b.inline(graph, [Ref(name)], {}))
