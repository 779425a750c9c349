"""The front end for Paddle: a program of either dialect becomes one flat graph of ATen operators."""

import jax.numpy as jnp

from converters.errors import ConversionError
from converters.formats.paddle_program import Program
from converters.frontends.paddle import operators as operators  # fills the table of rules
from converters.frontends.paddle.lite import restore
from converters.frontends.paddle.naming import place
from converters.frontends.paddle.source import describe
from converters.frontends.paddle.translator import Translator
from converters.graph.units import Tensor, Unit


def _tensors(program: Program) -> dict[str, Tensor]:
    marked = {name for name in program.weights if program.variables[name].is_parameter}
    trained = marked or program.weights.keys()  # before 2.2, programs did not mark their parameters
    return {
        name: Tensor(
            name, array, "parameter" if name in trained and jnp.issubdtype(array.dtype, jnp.floating) else "buffer"
        )
        for name, array in program.weights.items()
    }


def convert(program: Program) -> Unit:
    if not program.outputs:
        raise ConversionError("The Paddle program fetches nothing. Write it with `paddle.static.save_inference_model`.")
    tensors = _tensors(program)
    translator = Translator(runs := restore(program), tensors)
    root = Unit("Program", methods={"forward": translator.translate()}, source=describe(program, runs))
    root.shapes, root.lengths = translator.shapes, translator.lengths
    place(root, tensors, program.structured_names)
    return root
