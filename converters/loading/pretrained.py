"""`from_pretrained`: from a name on the Hugging Face hub, or a folder, to a `Model`."""

import dataclasses
import importlib.util
import inspect
import os
from typing import Any

import jax.numpy as jnp
import numpy as np

from converters.assembly.dtypes import HALF_PRECISION, check_param_dtype
from converters.assembly.placing import Disposable
from converters.assembly.shardings import check_sharding
from converters.common.collecting import collecting_rarely
from converters.common.errors import ConversionError, printable
from converters.common.frameworks import Library, framework_of
from converters.common.trees import nested_map
from converters.formats.arrays import to_numpy
from converters.formats.hub import CONFIG, Repository
from converters.graph.variables import origin_of
from converters.loading.models import load_model
from converters.model.backends import check_implementation
from converters.model.entries import entries, replace_unused_tensors, unused_tensors
from converters.model.module import Model

_OF_AN_AUTOENCODER = ("encode", "decode")


@collecting_rarely()
def from_pretrained(
    name_or_folder: str | os.PathLike[str], *example_inputs: Any, auto_class: str | type | None = None, **options: Any
) -> Model:
    """Loads a model with transformers, timm or diffusers, whichever its config is for, and converts it to Flax.

    It needs torch and that library. The `hub` extra installs torch and transformers.

    Args:
      name_or_folder: the name of a repository on the Hugging Face hub, or a folder that `save_pretrained` wrote.
      *example_inputs: inputs to record the model with. You need these, or `example_kwargs`, only if its config does not
        tell what it takes.
      auto_class: a model class of transformers or diffusers, or its name, such as "AutoModelForSequenceClassification".
        The default is the class that the config names.
      **options: the options of `load_model`. Any others are passed to the library, such as `revision`, `subfolder`,
        `num_labels` or `num_classes`. A repository's own code runs only if you pass `trust_remote_code=True`.

    Returns:
      The model, in eval mode. When you call it, the masks, the token types and the labels are optional. A checkpoint
      in half precision gets float32 weights, unless you pass `param_dtype`. A model of sentence-transformers also
      returns `sentence_embedding`, and an autoencoder of diffusers also has `encode` and `decode`.

    Raises:
      ConversionError: if the library cannot load the model, or it cannot be converted.

    Examples:
      >>> import transformers
      >>> config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2)
      >>> transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
      >>> model = converters.from_pretrained("tiny")  # or a name, such as "distilbert/distilgpt2"
      >>> model(np.array([[5, 8, 13]])).logits.shape
      (1, 3, 50)
    """
    ours, theirs = _split_options(options)
    name = os.path.expanduser(name_or_folder).removeprefix("hf-hub:").removeprefix("local-dir:")  # as timm has them
    repository = Repository(name, theirs)
    library = _library_for(repository, auto_class)
    if missing := [package for package in ("torch", library) if importlib.util.find_spec(package) is None]:
        advice = "Install fusedops with its `hub` extra." if library == "transformers" else f"pip install {library}"
        raise ConversionError(printable(f"Converting {name!r} needs {' and '.join(missing)}. {advice}"))
    if library == "transformers":
        return _from_transformers(repository, example_inputs, auto_class, ours, theirs)
    from converters.frontends import libraries

    module = libraries.read_module(library, repository, auto_class, theirs)
    if ours.get("methods") is None and all(hasattr(type(module), method) for method in _OF_AN_AUTOENCODER):
        ours["methods"] = _OF_AN_AUTOENCODER
    return load_model(Disposable(module), *example_inputs, **ours)


def _library_for(repository: Repository, auto_class: str | type | None) -> Library:
    library = repository.library()
    if library is None and auto_class is None and _is_in_timms_registry(repository.name):
        return "timm"
    # transformers has classes that wrap a model of timm.
    return "transformers" if library is None or (library == "timm" and auto_class is not None) else library


def _is_in_timms_registry(name: str) -> bool:
    if "/" in name or os.path.exists(name) or importlib.util.find_spec("timm") is None:
        return False
    return importlib.import_module("timm").is_model(name)


def _from_transformers(
    repository: Repository, example_inputs: tuple, auto_class: Any, ours: dict[str, Any], theirs: dict[str, Any]
) -> Model:
    from converters.frontends.libraries import sentence_transformers
    from converters.frontends.transformers import examples, reading, running

    name, has_head = repository.name, sentence_transformers.has_head(repository)
    if has_head and auto_class is None and "For" in str((repository.read_json(CONFIG) or {}).get("architectures")):
        auto_class = "AutoModel"  # the config still names the head that the encoder was pretrained with
    module = reading.read_module(name, auto_class, theirs)
    given = ours.pop("example_kwargs", None) or {}

    # Widening a model that was built in half precision would leave the constants that it has computed rounded.
    source_dtypes = {}
    if module.dtype.itemsize < 4 and _computes_in_float32(ours) and not _chooses_dtype(theirs):
        source_dtypes = {key: str(x.dtype).removeprefix("torch.") for key, x in module.state_dict().items()}
        del module
        module = reading.read_module(name, auto_class, theirs | {"dtype": "float32"})
        example_inputs, given = nested_map(_widened, (example_inputs, dict(given)))

    image_size = reading.image_size(name, theirs) if "pixel_values" in running.parameters_of(module) else None
    inputs = examples.example_inputs(module, example_inputs, given, image_size)
    if has_head and module.base_model is module:
        setattr(module, sentence_transformers.REPOSITORY, repository)
    model = load_model(Disposable(module), example_kwargs=inputs, **ours)
    _restore_source_dtypes(model, source_dtypes)
    return model


def _split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those for `load_model`, and those for the library. Both have a `dtype`, so its value tells which is meant."""
    names = set(inspect.signature(load_model).parameters)
    dtype = options.get("dtype")
    if framework_of(dtype) == "torch" or (isinstance(dtype, str) and dtype == "auto"):
        names.remove("dtype")
    ours = {name: value for name, value in options.items() if name in names}
    check_implementation(ours.get("implementation"))  # before a download that may take long
    check_param_dtype(ours.get("param_dtype"))
    check_sharding(ours.get("sharding"))
    return ours, {name: value for name, value in options.items() if name not in names}


def _computes_in_float32(options: dict[str, Any]) -> bool:
    given = [options[name] for name in ("dtype", "param_dtype") if options.get(name) is not None]
    return not given or jnp.dtype(given[0]) == jnp.float32


def _chooses_dtype(options: dict[str, Any]) -> bool:
    """Whether the user has told transformers in which dtype to read the checkpoint."""
    return any(options.get(name) not in (None, "auto") for name in ("dtype", "torch_dtype"))


def _widened(value: Any) -> Any:
    if hasattr(value, "shape") and (array := to_numpy(value)).dtype.name in HALF_PRECISION:
        return array.astype(np.float32)
    return value


def _restore_source_dtypes(model: Model, dtypes: dict[str, str]) -> None:
    if not dtypes:
        return
    for name, entry in entries(model, "torch").items():
        for variable, *_ in entry.pieces:
            if name in dtypes and (origin := origin_of(variable)):
                variable.set_metadata(origin=dataclasses.replace(origin, dtype=dtypes[name]))
    narrowed = {
        name: tensor.array.astype(dtypes[name]) for name, tensor in unused_tensors(model, "torch") if name in dtypes
    }
    replace_unused_tensors(model, narrowed)
