"""Adds an export from training mode to the export from eval mode of the same live module."""

import functools
from collections.abc import Collection

from converters.common.caveats import Caveat
from converters.formats.pt2 import Exported
from converters.frontends.pairing import OTHER_OUTPUTS, TrainingFailure, output_candidates, training_constant
from converters.frontends.torch.exported import ExportedModel, record
from converters.frontends.torch.modes import COUNTER
from converters.graph.builder import fresh
from converters.graph.calls import Call, Step, defined_names, nodes_in
from converters.graph.merging import Merger, skeleton
from converters.graph.nodes import Argument, Graph, Node, Ref, substitute
from converters.graph.units import Tensor
from converters.passes.support import missing_operator


def add_training(model: ExportedModel, exported: Exported, assumed: Collection[str]) -> None:
    """`assumed` is as for `Merger`. Raises `TrainingFailure`, and then `model` is as it was."""
    evaluated = model.recording
    trained = record(exported, functools.partial(find_tensor, model, exported))
    _check_operators(trained.run, tolerated=set(map(missing_operator, nodes_in(evaluated.run.steps))))
    _drop_counting(trained.run)
    candidates = output_candidates(evaluated.outputs, trained.outputs, evaluated.shapes, trained.shapes)

    merger = Merger(list(zip(evaluated.inputs, trained.inputs, strict=True)), assumed)
    run = merger.merge(evaluated.run, trained.run)
    outputs = {place: merger.output(value, candidates[place]) for place, value in evaluated.outputs.items()}

    caveats = evaluated.caveats + trained.caveats
    if evaluated.outputs.keys() != trained.outputs.keys():
        caveats.append(Caveat(("",), OTHER_OUTPUTS))
    entry = _with_checks_of(trained.entry, evaluated.entry)
    model.recording = evaluated._replace(entry=entry, run=run, outputs=outputs, caveats=caveats)


def find_tensor(model: ExportedModel, exported: Exported, name: str, kind: str, requires_grad: bool) -> Argument:
    """The tensor of `model` that a later export of the same module means."""
    if kind != "tensor_constant":
        return model.stored[name]
    return training_constant(name, exported.constants[name], (model.stored.get(name), *model.stored.values()))


def _check_operators(call: Call, tolerated: Collection[str | None]) -> None:
    """An operator that eval mode needs too is `tolerated`, because the whole model will be refused for it."""
    for step in call.steps:
        if isinstance(step, Call):
            _check_operators(step, tolerated)
        elif isinstance(step, Node) and (missing := missing_operator(step)) and missing not in tolerated:
            raise TrainingFailure(f"the operator `{missing}` is not supported", call.path)


def _drop_counting(call: Call) -> None:
    """A module that is just a batch norm becomes a layer, which has no place for its count of batches."""

    def counts(step: Step) -> bool:
        is_addition = isinstance(step, Node) and step.op == "add_" and isinstance(step.args[0], Tensor)
        return is_addition and step.args[0].name.endswith(COUNTER)  # type: ignore[union-attr]

    others = [step for step in call.steps if not counts(step)]
    if [getattr(step, "op", None) for step in others] == ["batch_norm"]:
        call.steps = others
    for step in call.steps:
        if isinstance(step, Call):
            _drop_counting(step)


def _with_checks_of(trained: Graph, evaluated: Graph) -> Graph:
    """Training may hold for fewer sizes of the inputs."""
    if list(map(skeleton, trained.nodes)) == list(map(skeleton, evaluated.nodes)):
        return evaluated
    names = {name: fresh() for name in defined_names(trained.nodes)}

    def rename(leaf: Argument) -> Argument:
        return Ref(names.get(leaf.name, leaf.name)) if isinstance(leaf, Ref) else leaf

    checks = Graph((), substitute(trained.nodes, rename, names.__getitem__), ())
    return evaluated.replace(nodes=(*evaluated.nodes, Node("by_mode", (Graph((), (), ()), checks))))
