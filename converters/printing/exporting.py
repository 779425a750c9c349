"""`flax_source` and `export_flax`."""

import ast
import hashlib
import os
from pathlib import Path
from typing import Any

from flax import nnx

from converters.adapters.merging import with_merged_adapters
from converters.adapters.output_layers import output_weights
from converters.common.errors import ConversionError, printable
from converters.common.processes import write_tensors_once
from converters.common.ties import borrowed_by
from converters.common.trees import follow, walk
from converters.export.files import LazyTensors, stream_safetensors
from converters.export.replacing import make_folder, replacing
from converters.model.interface import GraphModule
from converters.printing import weights
from converters.printing.classes.building import Classes
from converters.printing.formatting import as_text
from converters.printing.lowering import lower
from converters.printing.lowering.activations import pass_activations_up
from converters.printing.parts import Tree
from converters.printing.syntax import OWN, Global, function, statement

SOURCE = "model.py"


class SourceText(str):
    """Python's source. A notebook shows it with highlighting."""

    def _repr_html_(self) -> str:
        from pygments import highlight
        from pygments.formatters import HtmlFormatter
        from pygments.lexers import PythonLexer

        return highlight(self, PythonLexer(), HtmlFormatter(noclasses=True, nobackground=True))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def flax_source(module: nnx.Module) -> str:
    """Returns Flax source for a converted model, or for any of its submodules.

    The text has the imports and one class for each class of the source, with that of `module` last. Each takes its
    sizes as arguments, whose defaults are those of `module`, and has the same paths. So it can be filled with
    `nnx.update(new, nnx.state(module))`, and take the place of `module`. LoRA adapters count as merged.

    Args:
      module: a converted module.

    Raises:
      ConversionError: if it has something that cannot be written. The message names that, and the submodule.

    Examples:
      >>> import torch
      >>> class Gate(torch.nn.Module):
      ...     def __init__(self):
      ...         super().__init__()
      ...         self.fc = torch.nn.Linear(4, 4)
      ...     def forward(self, x):
      ...         return x * self.fc(x).sigmoid()
      >>> print(converters.flax_source(converters.load_model(Gate(), torch.ones(2, 4))).splitlines()[-1].strip())
      return x * jax.nn.sigmoid(self.fc(x))
    """
    return SourceText(as_text(_classes(_converted(module))))


def export_flax(model: nnx.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a converted model as `model.py` and `weights.safetensors`.

    `model.py` has the classes from `flax_source`, and a function `load` that returns the model with its weights, in
    eval mode. It needs neither PyTorch nor Paddle. LoRA adapters are merged into the weights.

    Args:
      model: a converted model, or one of its submodules.
      folder: the folder to write. Other files in it are left alone.

    Raises:
      ConversionError: if the model has something that cannot be written, or if the folder has a `model.py` that is not
        as this function left it. Nothing is written then.

    Examples:
      >>> import runpy
      >>> import torch
      >>> model = converters.load_model(torch.jit.script(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())))
      >>> converters.export_flax(model, "mine")
      >>> runpy.run_path("mine/model.py")["load"]()(np.ones((3, 4), np.float32)).shape
      (3, 8)
    """
    merged, path = _converted(model), Path(folder).expanduser()
    classes = _classes(merged)
    restore = statement("return converters.restore_flax(top, __file__)", top=Global(OWN, classes[-1].name).node)
    load = function("load", [], [ast.Expr(ast.Constant("Returns the model with its weights, in eval mode.")), restore])
    source = as_text([*classes, load]).encode()

    heads = output_weights(merged)
    output_layers = [prefix for prefix, node in walk(merged) if id(node) in heads]
    tensors, metadata = weights.contents(merged, output_layers, _checksum(source))

    def write(tensors: LazyTensors) -> None:
        make_folder(path)
        with replacing(path / SOURCE, check=lambda: _check_is_unedited(path)) as partial:
            stream_safetensors(tensors, partial.with_name(weights.WEIGHTS), metadata)
            partial.write_bytes(source)
        for compiled in path.glob("__pycache__/model.*.pyc"):  # Python tells an old one only by its size and second
            compiled.unlink(missing_ok=True)

    write_tensors_once(merged, tensors, write)


def _converted(module: Any) -> Any:
    if not isinstance(module, GraphModule):
        raise ConversionError(
            f"Only a converted module has code to write, and this is a {type(module).__name__}. Pass a model from "
            "`load_model`, or a submodule that is not a single layer."
        )
    merged = nnx.clone(with_merged_adapters(module))
    for path, layer in nnx.iter_modules(module):
        for name, variable in borrowed_by(layer).items():
            if not borrowed_by(copy := follow(merged, tuple(map(str, path)))):  # its owner lies outside
                nnx.Pytree.__setattr__(copy, name, variable)
    pass_activations_up(merged)
    return merged


def _classes(module: GraphModule) -> list[ast.ClassDef]:
    return Classes(lower(Tree(module))).write()


def _checksum(source: bytes) -> str:
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()


def _check_is_unedited(folder: Path) -> None:
    source, records = folder / SOURCE, weights.records_in(folder / weights.WEIGHTS)
    if source.exists() and (records is None or records.get("checksum") != _checksum(source.read_bytes())):
        message = f"{source} has been edited, or is not from `export_flax`. Nothing was written."
        raise ConversionError(printable(f"{message} Choose another folder, or delete that file."))
    if records is None and (folder / weights.WEIGHTS).exists():
        raise ConversionError(
            printable(f"{folder / weights.WEIGHTS} is not from `export_flax`. Choose another folder.")
        )
