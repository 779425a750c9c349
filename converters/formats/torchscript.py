"""TorchScript archives: a pickled tree of modules, and their classes as source text that is parsed but never run."""

import ast
import functools
import keyword
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from converters.common.errors import ConversionError
from converters.formats import pickles, python_source
from converters.formats.checkpoint import Checkpoint
from converters.formats.pickles import Placeholder
from converters.formats.torch_objects import Tensor
from converters.formats.torch_packed import SCRIPT_GLOBALS, float_weights
from converters.formats.torch_save import TorchArchive

MAX_CODE = 2**26
"""Bytes of source text."""

# TorchScript prints an attribute such as `in` bare, after a dot or in its declaration, and Python cannot parse that.
_KEYWORDS = "|".join(keyword.kwlist)
_KEYWORD_ATTRIBUTE = re.compile(
    rf'("(?:\\.|[^"\\])*")|(?:(?<=[\w)]\.)|(?<=^  )(?=\w+ : ))({_KEYWORDS})\b', re.MULTILINE
)
_ESCAPE = "__keyword"


def attribute_name(name: str) -> str:
    return name.removesuffix(_ESCAPE)


class Class:
    def __init__(self, name: str, definition: ast.ClassDef, is_scripted: bool) -> None:
        self.is_scripted = is_scripted
        """False if it was traced, or if the file does not tell."""
        self.name = re.sub(r"^__torch__\.|___torch_mangle_\d+\.", "", name)
        self.base = "".join(map(ast.unparse, definition.bases))
        self.methods: dict[str, ast.FunctionDef] = {}
        self.fields: list[str] = []
        self.constants: dict[str, ast.expr] = {}
        for statement in definition.body:
            match statement:
                case ast.FunctionDef(name):
                    self.methods[name] = statement
                case ast.AnnAssign(ast.Name(name), _, None):
                    self.fields.append(attribute_name(name))
                case ast.AnnAssign(ast.Name(name), _, ast.expr() as value) | ast.Assign([ast.Name(name)], value):
                    self.constants[attribute_name(name)] = value

    @functools.cached_property
    def tensors(self) -> dict[str, str]:
        """The names in its state dict, each with "parameter" or "buffer"."""
        listed = {kind: self.constants.get(f"__{kind}s__") for kind in ("parameter", "buffer")}
        return {name: kind for kind, names in listed.items() if names for name in ast.literal_eval(names)}


def _is_scripted(archive: TorchArchive, source: str) -> bool:
    """Beside the code lies where each line came from: Python functions for a script, and call stacks for a trace."""
    if (name := f"{source}.debug_pkl") not in archive.members or archive.members[name].file_size > MAX_CODE:
        return False
    origins = archive.read(name)
    return b"def " in origins and not re.search(rb"\(\d+\): [\w<>]+\n", origins)


class Script:
    def __init__(self, archive: TorchArchive) -> None:
        self.version = int(archive.read(".data/version" if ".data/version" in archive.members else "version"))
        self.constants = archive.unpickle("constants", SCRIPT_GLOBALS)
        self.root = archive.unpickle("data", SCRIPT_GLOBALS)
        self.classes: dict[str, Class] = {}
        self.functions: dict[str, ast.FunctionDef] = {}
        sources = [name for name in archive.members if name.startswith("code/") and name.endswith(".py")]
        if sum(archive.members[name].file_size for name in sources) > MAX_CODE:
            raise ConversionError(f"it holds over {MAX_CODE:,} bytes of code")
        for source in sources:
            package = source.removeprefix("code/").removesuffix(".py").replace("/", ".")
            text = _KEYWORD_ATTRIBUTE.sub(lambda found: found[1] or found[2] + _ESCAPE, archive.read(source).decode())
            is_scripted = _is_scripted(archive, source)
            for definition in python_source.parse(text).body:
                if isinstance(definition, ast.ClassDef):
                    name = f"{package}.{definition.name}"
                    self.classes[name] = Class(name, definition, is_scripted)
                elif isinstance(definition, ast.FunctionDef):
                    self.functions[f"{package}.{definition.name}"] = definition

    def module_class(self, value: Any) -> Class | None:
        cls = self.classes.get(value.origin) if isinstance(value, Placeholder) else None
        return cls if cls is not None and cls.base == "Module" else None

    def _state(self, node: Any) -> Iterator[tuple[str, Any]]:
        if cls := self.module_class(node):
            attributes = node.attributes
            yield from ((name, attributes.get(name)) for name in cls.tensors)
            yield from float_weights(node).items()
            yield from ((name, value) for name, value in attributes.items() if self.module_class(value))

    def state_dict(self) -> dict[str, np.ndarray]:
        return pickles.find_tensors(self.root, lambda x: x.data if isinstance(x, Tensor) else None, self._state)


def read(archive: TorchArchive) -> Checkpoint:
    script = Script(archive)
    constants = {f"CONSTANTS.c{i}": value.data for i, value in enumerate(script.constants) if isinstance(value, Tensor)}
    return Checkpoint(script.state_dict() or constants, "torchscript", "torch")  # freezing leaves only constants
