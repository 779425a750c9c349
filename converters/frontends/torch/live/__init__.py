"""Captures a live PyTorch module, by having PyTorch write the archive that a user would.

| File | Job |
|---|---|
| `inputs.py` | The example inputs |
| `methods.py`, `results.py` | The methods beside `forward`, and the objects that they return |
| `sizes.py` | Exports in eval mode, with as many sizes left free as the module allows |
| `formulas.py` | Keeps the formulas for those sizes short |
| `scalars.py` | Lets one number stand for an input with a number for each sample |
| `training.py` | Exports in training mode, and works around the modules that cannot be |
| `exporting.py` | One export |
| `assumptions.py` | Checks what an export takes for granted, with `small_sizes.py` and `caches.py` |
| `trials.py`, `comparing.py` | Run the module for those checks, and leave it as it was |
| `patches.py` | All our patches of PyTorch |
| `common/ties.py` | Follows this version of PyTorch where a gradient has no single right value |
| `observer.py` | Follows the module's code during an export |
| `arguments.py` | Records what each submodule is called with, and what it returns |
| `repeats.py` | Traces equal blocks once |
| `tree.py` | Adds the modules and the attributes that an export leaves out |
| `quantized.py`, `sparse.py` | Work around quantised layers and sparse buffers |
| `derivatives.py`, `identities.py` | Record the derivatives that the module's own code takes, and `vmap` |
| `stopping.py` | Ends a capture after the submodules that `outputs=` names, if later code branches |
| `values.py` | Fixes the sizes that are read from an integer input |
| `checks.py`, `frames.py` | Tells the branches that only reject bad inputs |
| `operators.py`, `functions.py` | Record what the exporter cannot: packed sequences, and custom backward passes |
"""

import contextlib
import inspect
import io
import zipfile
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from converters.common.caveats import Caveat
from converters.common.errors import ConversionError
from converters.formats.pt2 import Exported
from converters.frontends.observing import CAPTURE_LOCK, FIXED_DRAW, GRADIENT_HOOKS, Modules
from converters.frontends.signatures import Inputs, Methods, positional_parameters
from converters.frontends.torch import archives
from converters.frontends.torch.exported import ExportedModel
from converters.frontends.torch.exported_methods import ExportedMethod
from converters.frontends.torch.live.assumptions import add_conditions
from converters.frontends.torch.live.exporting import copy_of, modules_of, quietly, serialize
from converters.frontends.torch.live.inputs import Example, example_for
from converters.frontends.torch.live.methods import calling, examples_of, with_all_parameters
from converters.frontends.torch.live.observer import Progress
from converters.frontends.torch.live.quantized import fixed_ranges, has_packed_weights, traced
from converters.frontends.torch.live.scalars import accepting_scalars
from converters.frontends.torch.live.sizes import export_for_eval, fixed_sizes, limited_sizes
from converters.frontends.torch.live.sparse import without_sparse_tensors
from converters.frontends.torch.live.ties import follow_ties
from converters.frontends.torch.live.training import Training, capture_training, modes_change_weights, without_training
from converters.frontends.torch.live.tree import complete_tree
from converters.graph.provenance import Source
from converters.graph.units import Unit

_OLDEST_TORCH = "2.8"
"""Before this, `torch.export` wrote another kind of archive."""


def capture(
    source: Any, args: tuple, kwargs: dict[str, Any], dynamic_shapes: Any, methods: Methods = MappingProxyType({})
) -> Unit:
    if torch.__version__ < _OLDEST_TORCH and not isinstance(source, torch.jit.ScriptModule):
        raise ConversionError(
            f"A live module needs torch {_OLDEST_TORCH} or later, and this is {torch.__version__}. Upgrade torch, or "
            "pass `load_model` the result of `torch.jit.trace`."
        )
    is_recorded = isinstance(source, torch.jit.ScriptModule | torch.export.ExportedProgram)
    if not (is_recorded or isinstance(source, torch.nn.Module)):
        raise ConversionError(f"`source` must be a path or a live module, but is a {type(source).__name__}.")
    if is_recorded and dynamic_shapes is not None:
        raise ConversionError("`dynamic_shapes` applies to a live module, not to one that is traced or exported.")
    with CAPTURE_LOCK:
        progress = Progress(type(source).__name__)
        with quietly():
            if isinstance(source, torch.jit.ScriptModule):
                root = _from_script(source)
            elif is_recorded:
                root = archives.translate(serialize(source))
            elif has_packed_weights(source):
                root = _from_script(traced(source, example_for(source, args, kwargs, None)))
            else:
                with fixed_ranges(source) as caveats, without_sparse_tensors(source):
                    examples = examples_of(source, Inputs(args, kwargs), dynamic_shapes, methods)
                    root = _from_module(source, examples, progress)
                root.caveats += caveats
    follow_ties(root)
    return root


def _from_script(source: Any) -> Unit:
    file = io.BytesIO()
    try:
        torch.jit.save(source, file)
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConversionError(f"PyTorch cannot save this script: {reason}\nPass the module itself instead.") from error
    program = archives.read(zipfile.ZipFile(file))
    assert program is not None
    root = archives.translate(program)
    root.caveats += _hooked_weights(source)
    return root


class _Capture(NamedTuple):
    """Of one method, in both modes."""

    model: ExportedModel
    training: Training
    caveats: list[Caveat]
    stored_bytes: int


def _from_module(module: Any, examples: dict[str, Example], progress: Progress) -> Unit:
    if has_two_sets_of_weights := modes_change_weights(module):
        module = copy_of(module)
        module.eval()
    captures: list[_Capture] = []
    for name, example in examples.items():
        first = captures[0].model if captures else None
        with calling(module, name), _naming(name):
            captures.append(_capture_method(module, example, first, has_two_sets_of_weights, progress))

    root = captures[0].model.finish()
    for (name, example), (model, _, caveats, _) in zip(examples.items(), captures, strict=True):
        if name == "forward":
            root.caveats += caveats
            continue
        if isinstance(model, ExportedMethod):
            graph, caveats = model.finish_in(root), model.recording.caveats + caveats
        else:  # there is no `forward`, so this one came first
            graph, root.source = root.methods.pop("forward"), Source("torch")
        root.methods[name] = with_all_parameters(graph, inspect.signature(getattr(module, name)), example)
        root.caveats += [Caveat(tuple(path or name for path in paths), text) for paths, text in caveats]
    root = archives.complete(root, sum(capture.stored_bytes for capture in captures))

    modules, trainings = modules_of(module), [capture.training for capture in captures]
    rates = {path: rate for x in reversed(trainings) if x.export for path, rate in x.export.attention_rates.items()}
    complete_tree(root, modules, rates)
    _annotate(root, modules, trainings[0].modes, knows_modes=all(training.is_captured for training in trainings))
    for tensor in root.tensors:
        tensor.is_frozen = tensor.kind == "parameter" and tensor.name in trainings[0].frozen
    root.caveats += _hooked_weights(module)
    root.caveats += [Caveat((path,), GRADIENT_HOOKS) for path, inner in modules.items() if _has_backward_hooks(inner)]
    if "forward" in examples:
        assert root.source is not None
        root.methods["forward"] = accepting_scalars(root.methods["forward"], module, examples["forward"])
        parameters = positional_parameters(inspect.signature(module.forward), root.methods["forward"].inputs)
        root.source = root.source.with_signature(parameters=parameters)
    return root


@contextlib.contextmanager
def _naming(method: str) -> Iterator[None]:
    try:
        yield
    except ConversionError as error:
        if method == "forward":
            raise
        raise ConversionError(f"Cannot convert the method `{method}`. {error}") from error


def _capture_method(
    module: Any, example: Example, first: ExportedModel | None, has_two_sets_of_weights: bool, progress: Progress
) -> _Capture:
    """Captures what a call of the module runs now. It shares the tensors of `first`, if that is given."""
    evaluated = export_for_eval(module, example, progress)
    archive = serialize(evaluated.program, evaluated.hidden_weights)
    assert isinstance(archive.contents, Exported)
    add_conditions(archive.contents, evaluated)
    model = ExportedMethod(archive.contents, first) if first else ExportedModel(archive.contents)
    training = (
        without_training(module) if has_two_sets_of_weights else capture_training(module, evaluated, model, progress)
    )
    caveats = [*evaluated.caveats, *training.caveats, *(Caveat((path,), FIXED_DRAW) for path in evaluated.drew)]
    if example.dynamic_shapes is None:
        caveats += fixed_sizes(module, evaluated, training.export) + limited_sizes(module, evaluated)
    return _Capture(model, training, caveats, archive.stored_bytes)


def _has_backward_hooks(module: Any) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def _hooked_weights(module: Any) -> list[Caveat]:
    weights = module.named_parameters()
    return [
        Caveat((name,), GRADIENT_HOOKS) for name, w in weights if w._backward_hooks or w._post_accumulate_grad_hooks
    ]


def _annotate(root: Unit, modules: Modules, modes: dict[str, bool], knows_modes: bool) -> None:
    """Adds what a file would not tell. `modes` has each module's `training` after `train()`."""
    root.settings |= {"training": False, "is_live": True}
    for path, unit in root.walk():
        unit.knows_modes = knows_modes
        if (live := modules.get(name := ".".join(path))) is None:
            continue
        if isinstance(live, torch.nn.MultiheadAttention) and modes[name]:
            unit.settings["dropout"] = live.dropout
        if isinstance(live, torch.nn.modules.batchnorm._BatchNorm):
            unit.settings |= {"momentum": live.momentum, "track_running_stats": live.track_running_stats}
