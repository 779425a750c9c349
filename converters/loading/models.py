"""`load_model`: a file or a live module goes through a front end and the passes, and is assembled."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from flax import nnx
from flax.typing import Dtype, PrecisionLike

from converters.assembly import assemble
from converters.assembly.dtypes import check_param_dtype, may_round_float64, settle_dtypes
from converters.assembly.freezing import settle_frozen
from converters.assembly.naming import name_by_place
from converters.assembly.placing import Disposable, place
from converters.assembly.shardings import ShardingOption, check_sharding
from converters.common.collecting import collecting_rarely
from converters.common.errors import ConversionError, ConversionWarning
from converters.common.frameworks import framework_of, is_from_transformers, library_of
from converters.export.paddle.records import remember_layers
from converters.formats import paddle_model, read_checkpoint
from converters.formats.archives import open_archive
from converters.formats.blame import blaming, converting
from converters.formats.hub import refuse_pretrained
from converters.formats.identify import container_of
from converters.formats.mapping import mapping_files
from converters.formats.torch_examples import stored_example
from converters.formats.torch_save import TorchArchive
from converters.formats.unpacking import located
from converters.frontends import paddle
from converters.frontends.observing import CAPTURE_LOCK
from converters.frontends.signatures import Methods
from converters.frontends.torch import archives
from converters.frontends.torch.lowering import lower
from converters.graph.units import Unit
from converters.loading.adapters import finish_conversion, split_off_adapters
from converters.loading.examples import Example, check_example, declare_int32_inputs, example_of_recording
from converters.loading.methods import MethodsOption, check_has_methods, parse_methods
from converters.model.backends import check_implementation, set_implementation
from converters.model.blocks import set_remat
from converters.model.interface import set_skips_padding, set_source, source_of
from converters.model.module import Model
from converters.model.runtime.executor import check_skip_padding
from converters.passes import run_passes
from converters.saving import read_saved
from converters.saving.folder import find_saved


@collecting_rarely()
def load_model(
    source: Any,
    *example_inputs: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    methods: MethodsOption = None,
    outputs: str | Sequence[str] | None = None,
    fuse: bool = True,
    static_batchnorm: bool = False,
    dtype: Dtype | None = None,
    param_dtype: Dtype | None = None,
    precision: PrecisionLike = None,
    implementation: str | None = None,
    remat: bool = False,
    skip_padding: bool = False,
    sharding: ShardingOption = None,
    rngs: nnx.Rngs | None = None,
) -> Model:
    """Converts a whole PyTorch or Paddle model into a trainable Flax module. No code in a file is run.

    Args:
      source: a TorchScript or `.pt2` file; a Paddle inference model, given by its program, weights, prefix, folder or
        `.tar`; a folder from `save_model`; or a live module or `ExportedProgram`. Only the last two need their
        framework.
      *example_inputs: for a live module, the inputs to run it on while it is recorded. Most models of transformers,
        timm and diffusers need none.
      example_kwargs: more example inputs, by name.
      dynamic_shapes: for a live module, the input axes whose sizes may vary, in the form that `torch.export.export`
        takes, such as `{"x": {0: "batch"}}`. By default, every axis may vary that the module's code allows.
      methods: for a live PyTorch module, other methods to convert beside `forward`, such as `["encode", "decode"]`.
        Each takes the model's example inputs, or else those that `forward` passes to it. A mapping gives each name its
        own: a tensor, a tuple of positional inputs, or a dict of inputs by name.
      outputs: the path of a layer or the name of a tensor, or a list of them, to return instead of the model's usual
        outputs. Code that they do not depend on is left out, and may use operators that are not supported.
      fuse: if False, attention, batch norm and recurrent layers run as the source's operators instead of becoming
        `fusedops` layers.
      static_batchnorm: whether to keep the statistics of batch norms fixed, even after `train()`.
      dtype: the dtype that the layers compute in. By default it is inferred from the inputs and the weights.
      param_dtype: the dtype that the weights are stored in. By default it is float32 for a source in half precision,
        whose own dtype would round small updates away. Pass that dtype to save memory, for inference or for a frozen
        base. Any other source, and a folder from `save_model`, keeps its dtypes.
      precision: JAX's precision for every matrix multiplication and convolution.
      implementation: a back end, such as "native" or "xla", for every layer and operator that has it. By default, each
        chooses automatically.
      remat: whether to save memory in training. Each repeated block, such as a transformer's layer, then keeps only its
        inputs, and the backward pass computes it again.
      skip_padding: whether the results may be arbitrary at the positions that the attention mask hides. Under `jit` on
        a CPU, the layers then leave those rows out. All other results, the loss and the gradients stay the same. A
        model that mixes padded positions into the others is refused.
      sharding: how to spread the weights over several devices while they are read. With a `jax.sharding.Mesh`, every
        matrix is split over all its devices. A `NamedSharding` or a `PartitionSpec` is applied to the weights whose
        shapes it fits. A function is called with each weight's path and `jax.ShapeDtypeStruct`, and returns one of
        those two, or None. All other arrays are replicated.
      rngs: random streams for dropout. The default is `nnx.Rngs(dropout=0)`.

    Returns:
      The model, in eval mode. It takes the same inputs as the source, in the same layout, and returns the same outputs.

    Warns:
      ConversionWarning: for each difference that is found between how the model and its source train.

    Raises:
      ConversionError: if the source is damaged, holds only weights, or uses operators that are not supported. Also if
        it needs 64 bits, and `jax_enable_x64` is not set. For float64, `dtype=jnp.float32` accepts the rounding.

    Examples:
      >>> import torch
      >>> source = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
      >>> model = converters.load_model(source, torch.ones(2, 4))  # or `load_model("model.pt")`
      >>> model(np.ones((3, 4), np.float32)).shape
      (3, 8)
    """
    check_implementation(implementation)
    check_param_dtype(param_dtype)
    check_sharding(sharding)
    options = _Conversion(outputs, fuse, static_batchnorm, rngs)
    allow_partial, is_saved = outputs is not None, False
    example = Example(example_inputs, dict(example_kwargs or {}))
    wanted = parse_methods(methods)
    if "forward" in wanted:
        example = wanted.pop("forward") or example
    if isinstance(source, str | os.PathLike):
        if dynamic_shapes is not None:
            raise ConversionError("`dynamic_shapes` applies to a live module. A file has the sizes that it records.")
        path = Path(source).expanduser()
        with located(path) as found, mapping_files():
            if manifest := find_saved(found):
                model, is_saved = _open_saved(manifest, options), True
            else:
                root, stored = _read(found, allow_partial)
                model = _convert(root, found, options, is_live=False)
                del root  # it would keep the source's tensors in memory while they are placed
                declare_int32_inputs(model, stored)
                example = example if any(example.tensors()) else stored
        if record := source_of(model):  # a saved submodule has none
            set_source(model, dataclasses.replace(record, file=path.name))
    else:
        module, adapters = split_off_adapters(source.module if isinstance(source, Disposable) else source)
        taken = {name: own and own.taken_by(module) for name, own in wanted.items()}
        root = _capture(module, *example.taken_by(module), dynamic_shapes, taken, allow_partial, outputs)
        model = _convert(root, None, options, is_live=not isinstance(source, Disposable))
        stored = example_of_recording(module)
        declare_int32_inputs(model, stored)
        example = example if any(example.tensors()) else stored

    check_has_methods(model, wanted)
    may_round = may_round_float64(dtype, param_dtype)
    param_dtype = settle_dtypes(model, dtype, param_dtype, is_saved)
    place(model, sharding, param_dtype, empties_source=isinstance(source, Disposable))
    if not isinstance(source, str | os.PathLike):
        finish_conversion(model, adapters, rngs)
    given: dict[str, Any] = {"dtype": dtype, "precision": precision}
    attributes = {name: value for name, value in given.items() if value is not None}
    model.set_attributes(deterministic=True, use_running_average=True, **attributes, raise_if_not_found=False)
    check_example(model, example, may_round, runs_model=not isinstance(source, Disposable))
    for own in filter(None, wanted.values()):
        check_example(model, own, may_round, runs_model=False)
    if implementation is not None:
        set_implementation(model, implementation)
    if remat:
        set_remat(model)
    if skip_padding:
        _skip_padding(model, source, example)
    _warn_of_caveats(model)
    return model


def _skip_padding(model: Model, source: Any, example: Example) -> None:
    """Without an example nothing is refused. The rows that a model mixes in are then computed all the same."""
    set_skips_padding(model)
    if not any(example.tensors()) and is_from_transformers(source):
        from converters.frontends.transformers.examples import example_inputs

        example = Example((), example_inputs(source, (), {}))
    if any(example.tensors()):
        check_skip_padding(model, example.args, example.kwargs)


def _warn_of_caveats(model: Model) -> None:
    source = source_of(model)
    for caveat in source.notes.caveats if source else ():
        with CAPTURE_LOCK:  # a capture in another thread would silence it
            warnings.warn(str(caveat), ConversionWarning, stacklevel=4)


class _Conversion(NamedTuple):
    outputs: str | Sequence[str] | None
    fuse: bool
    static_batchnorm: bool
    rngs: nnx.Rngs | None


def _convert(root: Unit, path: Path | None, options: _Conversion, is_live: bool) -> Model:
    with converting(path):
        if root.source and root.source.framework == "torch":
            lower(root, fuse=options.fuse, static_batchnorm=options.static_batchnorm)
        run_passes(root, outputs=options.outputs, fuse=options.fuse, static_batchnorm=options.static_batchnorm)
        if root.source and options.outputs is not None:
            names = [options.outputs] if isinstance(options.outputs, str) else options.outputs
            root.source = root.source.with_signature(outputs=tuple(names))
        settle_frozen(root, is_live)
        model = assemble(root, nnx.Rngs(dropout=0) if options.rngs is None else options.rngs)
        remember_layers(model)
        name_by_place(model)
        return model


def _open_saved(manifest: Path, options: _Conversion) -> Model:
    if options.outputs is not None or not options.fuse or options.static_batchnorm:
        raise ConversionError("`outputs`, `fuse` and `static_batchnorm` apply when converting, not to a saved model.")
    with blaming(manifest):
        model = read_saved(manifest)
    if (rngs := options.rngs) is not None:
        for _, node in nnx.iter_graph(model):
            if isinstance(node, nnx.RngKey):
                node.set_value(rngs["dropout"]())
    return model


def _read(path: Path, allow_partial: bool) -> tuple[Unit, Example]:
    """The program in a file, and the inputs that it was recorded with, if the file has them."""
    with blaming(path):
        paddle_files = paddle_model.find_model(path)
        is_archive = not paddle_files and path.is_file() and container_of(path) == "zip"
    if paddle_files:
        with blaming(paddle_files.program):
            paddle_program = paddle_model.read_program(paddle_files)
        with converting(paddle_files.program):
            return paddle.convert(paddle_program, allow_partial=allow_partial), Example()
    if is_archive:
        with blaming(path), open_archive(path) as archive:
            torch_program = archives.read(archive)
            example = Example(*stored_example(TorchArchive(archive)), is_from_file=True)
        if torch_program:
            with converting(path):
                return archives.translate(torch_program), example

    refuse_pretrained(path)
    format = read_checkpoint(path).format
    with converting(path):
        if format in ("torchscript", "torch-pt2"):
            raise ConversionError("it is a folder; name the model's file in it.")
        raise ConversionError(
            f"it holds only weights ({format}), and not the code that uses them. Write the model in Flax and fill it "
            "with `load_weights`, or pass `load_model` the live module or an exported one."
        )


def _capture(
    source: Any,
    args: tuple,
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    methods: Methods,
    allow_partial: bool,
    outputs: Any,
) -> Unit:
    if is_from_transformers(source):
        from converters.frontends import transformers
        from converters.frontends.libraries.sentence_transformers import REPOSITORY, add_head

        root = transformers.capture(source, args, kwargs, dynamic_shapes, methods, may_generate=outputs is None)
        if repository := vars(source).get(REPOSITORY):
            add_head(root, source, repository)
        return root
    if framework_of(source) == "torch":
        from converters.frontends import libraries
        from converters.frontends.torch import live
        from converters.frontends.torch.live.stopping import capture_until

        library = library_of(source)
        capture_live = functools.partial(libraries.capture, library) if library else live.capture
        return capture_until(outputs, source, lambda: capture_live(source, args, kwargs, dynamic_shapes, methods))
    if framework_of(source) == "paddle":
        from converters.frontends.paddle.live import capture
        from converters.frontends.paddle.rates import note_learning_rates

        with mapping_files():  # it has Paddle write the model, and reads that
            root = capture(source, args, kwargs, dynamic_shapes, allow_partial)
        note_learning_rates(root, source)
        return root
    hint = " For a state dict, use `load_weights`." if isinstance(source, Mapping) else ""
    raise ConversionError(f"`source` must be a path or a live module, but is a {type(source).__name__}.{hint}")
