"""`fusedops export`."""

import enum
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from converters.cli.sources import Subfolder, open_model
from converters.cli.terminal import console, literal
from converters.common.errors import ConversionError, printable

if TYPE_CHECKING:
    from converters.graph.provenance import TensorSpec

_SHAPE = "An example input, as in `2x3x224x224` or `input_ids=2x16:int64`. Give one for each input."
_ARRAYS = "An .npz with example inputs, named in.<name> as for `verify`."
_FORMAT = "By default ONNX for a path that ends in .onnx."

_EXAMPLE = re.compile(r"(?:(?P<name>[^=]+)=)?(?P<shape>\d+(?:x\d+)*)(?::(?P<dtype>\w+))?")
_LABELS = re.compile("label|^(start|end)_positions$")
"""The inputs from which a model of transformers computes its loss."""
_BATCH, _OTHER_SIZES = 2, 64
"""For the sizes that a source leaves open."""


class Format(enum.StrEnum):
    onnx = "onnx"
    paddle = "paddle"
    flax = "flax"


def export(
    source: Annotated[Path, typer.Argument(help="A folder from `save_model`, or anything that `convert` takes.")],
    path: Annotated[Path, typer.Argument(help="The .onnx file, the prefix of Paddle's files, or a folder for Flax.")],
    format: Annotated[Format | None, typer.Option(help=_FORMAT)] = None,
    shapes: Annotated[list[str] | None, typer.Option("--input", help=_SHAPE)] = None,
    arrays: Annotated[Path | None, typer.Option("--inputs", help=_ARRAYS)] = None,
    check: Annotated[bool, typer.Option(help="Run the ONNX file in onnxruntime beside the model.")] = False,
    dynamic: Annotated[bool, typer.Option(help="Keep sizes dynamic where the model allows it.")] = True,
    opset: Annotated[int, typer.Option(help="The lowest version of ONNX's operators.")] = 14,
    max_opset: Annotated[int | None, typer.Option(help="The highest that your runtime has.")] = None,
    signed_weights: Annotated[bool, typer.Option(help="Store rounded weights as int8 instead of uint8.")] = False,
    source_outputs: Annotated[bool, typer.Option(help="For Paddle: restore what `outputs=` left out.")] = False,
    subfolder: Subfolder = None,
) -> None:
    """Write a model as an ONNX file, as a Paddle inference model or as Flax source."""
    import converters

    if format is None and path.suffix != ".onnx":
        raise ConversionError(
            "Give a path that ends in .onnx, or pass `--format paddle`, `--format flax` or `--format onnx`."
        )
    if shapes and arrays:
        raise ConversionError("Pass either `--input` or `--inputs`.")
    has_onnx_options = shapes or arrays or check or signed_weights or max_opset or not dynamic or opset != 14
    if format == Format.flax and (has_onnx_options or source_outputs):
        raise ConversionError("`--format flax` takes no other options.")
    model = open_model(source, {"subfolder": subfolder})
    if format == Format.flax:
        converters.export_flax(model, path)
        console.print("Wrote", literal(path / "model.py", "bold"), "and its weights.", soft_wrap=True)
        return
    if format == Format.paddle:
        if has_onnx_options:
            raise ConversionError("Apart from `--source-outputs`, the options apply only to ONNX.")
        program = converters.export_paddle(model, path, source_outputs=source_outputs)
        console.print("Wrote", literal(program, "bold"), soft_wrap=True)
        return
    if source_outputs:
        raise ConversionError("`--source-outputs` applies only to `--format paddle`.")

    args, kwargs = _examples(model, shapes or [], arrays)
    options = {"check": check, "dynamic": dynamic, "opset": opset, "max_opset": max_opset}
    try:
        converters.export_onnx(model, path, *args, example_kwargs=kwargs, signed_weights=signed_weights, **options)  # type: ignore[arg-type]
    except ModuleNotFoundError as error:
        raise ConversionError(str(error)) from error
    except (TypeError, ValueError) as error:
        raise ConversionError(
            f"The model cannot take the example inputs: {error} Give others with `--input`."
        ) from error
    _show(path, check)


def _examples(model: Any, shapes: list[str], arrays: Path | None) -> tuple[tuple, dict[str, Any]]:
    """The inputs by position and by name."""
    from converters.graph.nodes import Graph
    from converters.loading.weights.sources import as_checkpoint
    from converters.model.interface import graphs_of, source_of
    from converters.verification import recordings

    if arrays:
        return recordings.inputs(as_checkpoint(arrays), model), {}
    record, forward = source_of(model), graphs_of(model).get("forward", Graph((), (), None))
    declared = {spec.name: spec for spec in record.signature.inputs} if record else {}
    ragged = {node.args[1] for node in forward.nodes if node.op == "ragged.accept"}
    if not shapes:
        if not declared:
            raise ConversionError("The model does not record its inputs. Give an example, as in `--input 1x3x224x224`.")
        wanted = [spec for name, spec in declared.items() if not (name in forward.defaults and _LABELS.search(name))]
        return (), {spec.name: _declared_example(spec, spec.name in ragged) for spec in wanted}

    args, kwargs = [], {}
    for position, text in enumerate(shapes):
        if not (found := _EXAMPLE.fullmatch(text)):
            raise ConversionError(printable(f"Cannot read `--input {text}`. Write it as `2x3` or `ids=2x16:int64`."))
        name = found["name"] or dict(enumerate(forward.inputs)).get(position, "")
        dtype = found["dtype"] or (declared[name].dtype if name in declared else "float32")
        example = _example(list(map(int, found["shape"].split("x"))), dtype, name in ragged)
        if found["name"]:
            kwargs[name] = example
        else:
            args.append(example)
    return tuple(args), kwargs


def _declared_example(spec: "TensorSpec", is_ragged: bool) -> Any:
    shape = (-1, *spec.shape) if is_ragged else spec.shape  # Paddle declares the rows of all sequences as one axis
    sizes = [_OTHER_SIZES if size < 0 else size for size in shape]
    if shape[:1] == (-1,):
        sizes[0] = _BATCH
    return _example(sizes, spec.dtype, is_ragged)


def _example(shape: list[int], dtype: str, is_ragged: bool) -> Any:
    """Random floats, or else ones, which are valid as ids, as lengths and as a mask."""
    from fusedops import Ragged

    try:
        array = np.ones(shape, dtype)
    except TypeError:
        raise ConversionError(printable(f"{dtype!r} is no dtype. Use one such as float32 or int64.")) from None
    if array.dtype.kind == "f":
        array = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    return Ragged(array, np.full(shape[0], shape[1])) if is_ragged and len(shape) > 1 else array


def _show(path: Path, was_checked: bool) -> None:
    import onnx

    model = onnx.load(path, format="protobuf", load_external_data=False)
    for title, ports in (("Input ", model.graph.input), ("Output", model.graph.output)):
        for port in ports:
            tensor = port.type.tensor_type
            sizes = ", ".join(size.dim_param or str(size.dim_value) for size in tensor.shape.dim)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            console.print(literal(f"{title} {port.name}  [{sizes}]  {dtype}"), soft_wrap=True)
    verdict = " It matches the model in onnxruntime." if was_checked else ""
    console.print(
        "Wrote", literal(path, "bold"), f"with opset {model.opset_import[0].version}.{verdict}", soft_wrap=True
    )
