"""`verify`: runs the source in its own framework beside the Flax module, and compares them layer by layer."""

import dataclasses
import math
import operator
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flax import nnx

from converters.adapters.merging import with_merged_adapters
from converters.common.errors import ConversionError, InputError
from converters.common.frameworks import framework_of, is_from_transformers
from converters.formats import paddle_model
from converters.formats.blame import blaming
from converters.formats.sentence_modules import EMBEDDING, HEAD
from converters.formats.unpacking import located
from converters.layouts import is_abstract
from converters.loading.models import load_model
from converters.loading.weights.sources import as_checkpoint
from converters.model.interface import graphs_of, member_names, source_of
from converters.verification import flax_run, parameters, recordings
from converters.verification.report import VerifyReport, compare
from converters.verification.results import Results

_NEEDS_ADAPTER = (
    "`verify` gave your module the source's inputs as they are. If it takes others, such as images with the channels "
    "last, pass an adapter: `call=lambda model, x: model(jnp.moveaxis(x, 1, -1))`."
)


def verify(
    source: Any,
    *inputs: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    train: bool = False,
    model: nnx.Module | None = None,
    call: Callable[..., Any] | None = None,
    recorded: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> VerifyReport:
    """Runs a Flax module and its source on the same inputs, and compares them layer by layer. Neither is changed.

    Unless you pass `recorded`, this opens the source with PyTorch or Paddle, which can run code in the file. Use it
    only on files that you trust.

    Args:
      source: a file or a live module, as for `load_model`.
      *inputs: the inputs, in the source's layout.
      example_kwargs: more inputs, by name.
      train: whether to compare in training mode instead of eval mode. This also compares the buffers after the step,
        and the kinds and rates of the random draws. The draws themselves are replaced by the same constants on both
        sides.
      model: the module to check, such as one that you ported by hand. The default is `load_model(source)`.
      call: an adapter for a module that takes or returns something else than the source does. It is called as
        `call(model, *inputs, **example_kwargs)`, and returns the outputs.
      recorded: an `.npz` file or a dict to compare with, instead of running the framework. It holds the outputs as
        `out.0`, `out.1` and so on. It may also hold the outputs of layers as `layer.<path>`, and the inputs as
        `in.<name>`.
      tolerance: the largest acceptable error, relative to the scale of each tensor. The default is 1e-4, and larger in
        half precision. The root mean square error of a gradient may be 100 times this.

    Returns:
      A report that prints as a table. `ok` says whether the two match. If they do not, `first_divergence` names the
      place and `cause` guesses why. `layers`, `outputs`, `gradients` and `buffers` hold the errors, and `random_sites`
      lists the random draws of each side. For a converted model, `parameters` has the number of each side's.

    Examples:
      >>> import torch
      >>> converters.verify(torch.jit.script(torch.nn.Linear(4, 8)), np.ones((3, 4), np.float32)).ok
      True
    """
    check_tolerance(tolerance)
    if train and recorded is not None:
        raise InputError("`train=True` needs the framework itself, so it cannot be combined with `recorded`.")
    arrays = None if recorded is None else as_checkpoint(recorded)
    is_file = isinstance(source, str | os.PathLike)
    named = dict(example_kwargs or {})
    if model is None:
        model = load_model(source) if is_file else load_model(source, *inputs, example_kwargs=named)
    if any(isinstance(node, nnx.Param) and is_abstract(node) for _, node in nnx.iter_graph(model)):
        raise ConversionError("The model has shapes but no weights yet. Call `load_weights` first.")
    model = with_merged_adapters(model)
    if arrays is not None and not inputs:
        inputs = recordings.inputs(arrays, model, given=named)
    inputs, keywords = (*inputs, *named.values()), tuple(named)

    if arrays is not None:
        theirs = recordings.results(arrays)
    elif is_file:
        with located(Path(source).expanduser()) as path:
            theirs = _run_source(path, inputs, keywords, model, train)
    else:
        theirs = _run_source(source, inputs, keywords, model, train)

    if (
        call is None
        and is_from_transformers(source)
        and HEAD in member_names(model)
        and not _returns_inner_values(model)
    ):
        call = _as_encoder

    # A model from `outputs=` does not return what its source does, so only its layers can be compared.
    only_layers = arrays is None and call is None and _returns_inner_values(model)
    if only_layers and train:
        raise InputError("`train=True` needs the whole model, but this one was loaded with `outputs=`.")
    if only_layers:
        theirs.outputs, theirs.gradients = [], {}
    try:
        ours = flax_run.run(model, call or operator.call, inputs, keywords, theirs, train)
    except (TypeError, ValueError) as error:
        if call is None and not graphs_of(model):
            error.add_note(_NEEDS_ADAPTER)
        raise
    if only_layers:
        ours.outputs = []
    if arrays is not None:
        recordings.check_paths(theirs, ours, model)
    report = compare(ours, theirs, inputs, tolerance, is_recorded=arrays is not None)
    # A port may rightly have other parameters, such as one bias for a recurrent layer's two.
    is_whole = not only_layers and call is not _as_encoder
    if theirs.framework and theirs.parameters is not None and source_of(model) and is_whole:
        report = dataclasses.replace(report, parameters=parameters.count(model, theirs.framework, theirs.parameters))
    if only_layers and not report.layers:
        raise ConversionError(
            "The model was loaded with `outputs=`, and it has no layer whose result the source reports. Verify the "
            "whole model, or pass the values that you expect as `recorded`."
        )
    return report


def _as_encoder(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The source is only the encoder of this model of sentence-transformers."""
    return model(*args, **kwargs).updated({EMBEDDING: None})


def _returns_inner_values(model: nnx.Module) -> bool:
    forward = graphs_of(model).get("forward")
    return forward is not None and any(node.op == "tapped" for node in forward.nodes)


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"`tolerance` must be finite and not negative, but is {tolerance}.")


def _run_source(source: Any, inputs: tuple, keywords: tuple[str, ...], model: nnx.Module, train: bool) -> Results:
    paddle_files = None
    if isinstance(source, Path):
        with blaming(source):
            paddle_files = paddle_model.find_model(source)
    elif framework_of(source) is None:
        raise ConversionError(f"`source` must be a path or a live module, but is a {type(source).__name__}.")
    if paddle_files and train:
        raise InputError("Paddle cannot train an inference program. For `train=True`, pass the live layer.")
    try:
        if paddle_files or framework_of(source) == "paddle":
            from converters.verification import paddle_run

            if paddle_files:
                return paddle_run.run_program(paddle_files, inputs, keywords, model)
            results = paddle_run.run_layer(source, inputs, keywords, train)
            results.parameters = parameters.sizes_in(source)
            return results
        from converters.verification import torch_run

        return torch_run.run(source, inputs, keywords, train)
    except ConversionError:
        raise
    except ModuleNotFoundError as error:
        raise ConversionError(
            f"Running the source needs {error.name}. Install it, or compare with `recorded` outputs."
        ) from error
    except Exception as error:
        reason = str(error).strip().splitlines() or [""]
        raise ConversionError(
            f"The source itself fails on these inputs: {type(error).__name__}: {reason[-1]}"
        ) from error
