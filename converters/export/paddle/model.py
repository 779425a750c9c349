"""Puts the changed program and its weights together, and writes the files."""

import os
import pickle
import re
from pathlib import Path

from converters.adapters.merging import with_merged_adapters
from converters.common.errors import ConversionError, printable
from converters.common.processes import write_once
from converters.export.paddle.int8 import write_rounding
from converters.export.paddle.layers import Layers
from converters.export.paddle.writer import Writer
from converters.export.replacing import make_folder, replacing
from converters.export.rounding import check_fits_program
from converters.export.weights import tensors_of_entry
from converters.formats import paddle_desc, paddle_pir, paddle_tensors
from converters.formats.paddle_program import Program
from converters.graph.nodes import reads, stem
from converters.graph.provenance import Source
from converters.model.entries import unused_tensors
from converters.model.interface import graphs_of, source_of
from converters.model.module import Model

_DIALECTS = {".pdmodel": paddle_desc, ".json": paddle_pir}


def export_paddle(
    model: Model, prefix: str | os.PathLike[str], *, source_outputs: bool = False, round_weights: bool = False
) -> Path:
    """Writes a model that came from Paddle as a Paddle inference model. It does not need Paddle.

    The program has the same format as the source's, ProgramDesc or PIR. You may have replaced a layer by one of the
    same kind with other sizes, such as a head for new classes. A model from `quantize` is written with
    `quantize_linear` operators.

    Args:
      model: a model from `load_model` or `quantize`.
      prefix: the path of the files without their extensions, as for `paddle.jit.save`. Its folder is created if
        necessary.
      source_outputs: for a model that you loaded with `outputs=`, whether the program returns the source's original
        outputs instead. Use it to restore the softmax that you left out for training.
      round_weights: whether to round the weights to the dtypes that the program declares. Without it, a program in half
        precision is refused once training in float32 has given it values that do not fit.

    Returns:
      The path of the program, which is a `.pdmodel` or a `.json` file. The weights are in a `.pdiparams` beside it.

    Raises:
      ConversionError: if the program cannot express one of your changes. Nothing is written in that case.

    Examples:
      >>> import paddle
      >>> model = converters.load_model(paddle.nn.Sequential(paddle.nn.Linear(4, 3)), paddle.ones([1, 4]))
      >>> model[0] = nnx.Linear(4, 10, rngs=nnx.Rngs(0))
      >>> converters.export_paddle(model, "exported/inference").name
      'inference.json'
    """
    source = _paddle_source(model)
    model = with_merged_adapters(model)
    writer = Writer(source.program)
    layers = Layers(model, source.program.layers, writer)
    writer.tensors |= {writer.program_name(name): unused.array for name, unused in unused_tensors(model, "paddle")}
    writer.tensors = {name: array for name, array in writer.tensors.items() if name in writer.program.variables}
    for name, entry in layers.entries.items():
        for key, array in tensors_of_entry(name, entry, entry.dtype if round_weights else None).items():
            check_fits_program(key, array, entry.dtype)
            writer.tensors[key] = array
    write_rounding(model, layers, writer)
    if not source_outputs:
        writer.outputs = _tapped_variables(model, writer.program) or writer.outputs
    path_prefix = Path(prefix).expanduser()
    write_once(model, lambda: _write_files(writer, writer.finish(), path_prefix))
    return Path(f"{path_prefix}{writer.editor.suffix}")


def _paddle_source(model: Model) -> Source:
    if (source := source_of(model)) is None:
        raise TypeError(
            f"`model` must be a whole model from `load_model`, but is a {type(model).__name__} on its own. "
            "`export_onnx` takes any module."
        )
    if source.framework != "paddle":
        raise ConversionError("This model came from PyTorch, so it has no Paddle program. Use `export_onnx`.")
    if not source.program.data:
        raise ConversionError(
            "This model has no program to write: it came from a file that Paddle-Lite has optimised, or was saved by "
            "an earlier version. Convert the inference model itself, and copy the weights with `nnx.update`."
        )
    return source


def _tapped_variables(model: Model, program: Program) -> tuple[str, ...]:
    """The variables that `outputs=` has chosen. Empty if the model returns what its source does."""
    graph = graphs_of(model)["forward"]
    packed = {node.target: node.args[0].name for node in graph.walk() if node.op == "ragged.pack"}
    taps = {node.args[0]: reads(node.args[1]) for node in graph.walk() if node.op == "tap"}
    variables = []
    for index, wanted in (node.args for node in graph.nodes if node.op == "tapped"):
        names = [stem(name) or stem(packed.get(name, "")) for name in taps[index]]
        if not all(name in program.variables for name in names):
            raise ConversionError(
                printable(f"The output {wanted!r} is no variable of the program. Pass `source_outputs=True`.")
            )
        variables += names
    return tuple(variables)


def _write_files(writer: Writer, data: bytes, prefix: Path) -> None:
    suffix = writer.editor.suffix
    path, weights, info = (Path(f"{prefix}{ending}") for ending in (suffix, ".pdiparams", ".pdiparams.info"))
    program = _DIALECTS[suffix].parse(data)
    if lost := [name for name in program.stored if name not in writer.tensors]:
        raise ConversionError(printable(f"The program needs {lost}, which the model no longer has."))

    def refuse_other_dialect() -> None:
        for other in (Path(f"{prefix}{ending}") for ending in _DIALECTS if ending != suffix):
            if other.exists():
                raise ConversionError(
                    printable(f"{other} would share the weights of {path.name}. Delete it, or choose another prefix.")
                )

    make_folder(path.parent)
    with replacing(path, stale=re.escape(info.name), check=refuse_other_dialect) as partial:
        partial.write_bytes(data)
        paddle_tensors.write_records(map(writer.tensors.__getitem__, program.stored), partial.with_name(weights.name))
        if writer.structured_names or info.exists():
            partial.with_name(info.name).write_bytes(_info(program, writer.structured_names))


def _info(program: Program, structured_names: dict[str, str]) -> bytes:
    """The file that gives layers their paths. `paddle.jit.load` wants an entry for each tensor."""
    entries: dict[str, dict[str, str | bool]] = {}
    for name in program.stored:
        variable = program.variables[name]
        entries[name] = {"structured_name": structured_names[name]} if name in structured_names else {}
        entries[name] |= {"stop_gradient": variable.stops_gradient or not variable.is_parameter}
        if variable.is_parameter:
            entries[name]["trainable"] = not variable.stops_gradient
    return pickle.dumps(entries, protocol=2)
