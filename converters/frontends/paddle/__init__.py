"""The front end for Paddle: a program of either dialect becomes one flat graph of ATen operators."""

from collections.abc import Callable

import jax.numpy as jnp

from converters.common.errors import ConversionError
from converters.formats.paddle_program import Program
from converters.frontends.paddle import operators as operators  # fills the table of rules
from converters.frontends.paddle.lite import restore
from converters.frontends.paddle.naming import place
from converters.frontends.paddle.quantization import range_names, with_float_weights
from converters.frontends.paddle.source import describe
from converters.frontends.paddle.translator import Translator
from converters.graph.nodes import Graph
from converters.graph.units import Tensor, Unit

Refinement = Callable[[Graph, Translator, dict[str, Tensor]], Graph]
"""Gets the program's graph, its translator and its tensors, to which it may add."""


def tensors_of(program: Program) -> dict[str, Tensor]:
    marked = {name for name in program.weights if program.variables[name].is_parameter}
    trained = marked or program.weights.keys()  # before 2.2, programs did not mark their parameters
    tensors = {}
    for name, array in program.weights.items():
        is_weight = name in trained and jnp.issubdtype(array.dtype, jnp.inexact)
        is_frozen = is_weight and program.variables[name].stops_gradient
        tensors[name] = Tensor(name, array, "parameter" if is_weight else "buffer", is_frozen=is_frozen)
    return tensors


def _blind_spots(program: Program) -> str:
    lost = "code under `if self.training`, or which batch norms were frozen"
    if program.format != "paddle-pir":
        lost = "code under `if self.training`, frozen layers, `stop_gradient` or `no_grad`"
    return f"This inference program does not record {lost}. To keep those, convert the live layer."


def convert(program: Program, add_training: Refinement | None = None, allow_partial: bool = False) -> Unit:
    """`allow_partial` leaves out what cannot be converted, for a user who wants only inner values."""
    if not program.outputs:
        raise ConversionError("The Paddle program fetches nothing. Write it with `paddle.static.save_inference_model`.")
    tensors, runs = tensors_of(program), restore(program)
    translator = Translator(with_float_weights(runs, tensors), tensors, knows_mode=add_training is not None)
    graph = translator.translate(allow_partial)
    if add_training:
        graph = add_training(graph, translator, tensors)
    source = describe(program, runs).with_notes(blind_spots=_blind_spots(program))
    root = Unit("Program", methods={"forward": graph}, source=source)
    root.program.left_out = translator.report()
    root.shapes, root.program.lengths = translator.shapes, translator.lengths
    # Ranges get a place of their own. Beside a layer's weights, they would keep it from taking that path.
    ranges = {name: f"ranges.{name.replace('.', '_')}" for name in range_names(runs)}
    for name, tensor in tensors.items():
        tensor.is_loose = name not in program.structured_names
    place(root, tensors, {**program.structured_names, **ranges})
    return root
