"""Adds a program from training mode to the program from eval mode of the same live layer."""

from collections.abc import Sequence

from converters.common.errors import ConversionError
from converters.formats.paddle_program import Program
from converters.frontends.paddle import tensors_of
from converters.frontends.paddle.quantization import with_float_weights
from converters.frontends.paddle.translator import Translator
from converters.frontends.pairing import TrainingFailure, output_candidates, training_constant
from converters.graph.calls import Call
from converters.graph.merging import Merger
from converters.graph.nodes import Argument, Graph, leaves, substitute
from converters.graph.outlining import outline
from converters.graph.units import Tensor, Unit


def add_training(
    program: Program, places: tuple[Sequence[tuple], Sequence[tuple]], graph: Graph, evaluated: Translator,
    tensors: dict[str, Tensor],
) -> Graph:  # fmt: skip
    """Raises `TrainingFailure`.

    Args:
      program: from training mode.
      places: for eval mode and for training, where each output lies in the nest that the layer returns.
      graph: from eval mode.
      evaluated: its translator.
      tensors: its tensors. The weights that only training reads are added.
    """
    in_state_dict = {name: t for name, t in tensors_of(program).items() if name in program.structured_names}
    shared = in_state_dict | tensors
    others = {name: Tensor(name, array, "constant") for name, array in program.weights.items() if name not in shared}
    translator = Translator(with_float_weights(program, shared | others), shared | others, knows_mode=True)
    try:
        trained = translator.translate()
    except ConversionError as error:
        problem = str(error).splitlines()[1:2] or [str(error)]
        raise TrainingFailure(f"its program has {problem[0].strip()}", "") from error

    known, stored = [leaf for leaf in leaves(graph) if isinstance(leaf, Tensor)], set(shared.values())

    def paired(leaf: Argument) -> Argument:
        is_new = isinstance(leaf, Tensor) and leaf not in stored
        return training_constant(leaf.name, leaf.array, known) if is_new else leaf

    trained = substitute(trained, paired)
    outputs = dict(zip(places[0], _fetched(graph), strict=True))
    training_outputs = dict(zip(places[1], _fetched(trained), strict=True))
    candidates = output_candidates(outputs, training_outputs, evaluated.shapes, translator.shapes)

    merger = Merger([(name, name) for name in graph.inputs])
    run = merger.merge(Call("", "", list(graph.nodes)), Call("", "", list(trained.nodes)))
    merged = tuple(merger.output(value, candidates[place]) for place, value in outputs.items())
    tensors |= shared
    return outline(Unit(), run, merged).replace(inputs=graph.inputs)


def _fetched(graph: Graph) -> tuple[Argument, ...]:
    return graph.output if isinstance(graph.output, tuple) else (graph.output,)
