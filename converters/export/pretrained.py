"""`save_pretrained`: a folder that the model's own library loads."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from flax.typing import Dtype

from converters.adapters.merging import with_merged_adapters
from converters.common.errors import ConversionError, printable
from converters.common.lazy import LazyArray
from converters.common.processes import gather, write_once, write_tensors_once
from converters.export.baseline import unchanged_weights
from converters.export.configs import Config, config_for, for_todays_code, reader_dtype, set_everywhere
from converters.export.diffusers_lora import LORA_WEIGHTS, diffusers_lora
from converters.export.files import LazyTensors, write_safetensors
from converters.export.peft import peft_adapter
from converters.export.replacing import make_folder, replacing
from converters.export.sentence_head import for_folder, split_off_head
from converters.export.weights import lazy_weights
from converters.formats.fingerprints import fingerprint
from converters.formats.hub import CONFIG
from converters.graph.checkpoint_layout import as_in_checkpoint
from converters.graph.provenance import Pretrained
from converters.model.interface import source_of
from converters.model.module import Model

Files = dict[str, bytes]

_WEIGHTS = {"transformers": "model", "timm": "model", "diffusers": "diffusion_pytorch_model"}
"""How the names of each library's files of weights start."""
_ADAPTER_WEIGHTS, _ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_ANY_ENDING = r"(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"


def save_pretrained(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    adapter: bool = False,
    dtype: Dtype | None = None,
    max_shard_size: int = 5 * 10**9,
) -> None:
    """Writes a model as a folder that its library can load: transformers, sentence-transformers, timm or diffusers.

    If you have changed the number of labels, tokens or blocks, the config follows. Only a changed stack of blocks needs
    transformers and PyTorch, to try the new config.

    The folder is replaced as a whole. If the disk fills up, an earlier model in it stays intact, and neither a kill nor
    another save at the same time leaves a mixture of two models.

    Args:
      model: a model from `from_pretrained`, or from a live module of transformers, timm or diffusers. You may have
        trained it, or saved and loaded it.
      folder: the folder to write. Weights from an earlier save are replaced, and other files, such as a tokenizer's,
        are left alone.
      adapter: whether to write only the adapters, for `peft.PeftModel.from_pretrained`. Each layer that differs from
        the original checkpoint is included, such as a new head. A model of diffusers gets the file for that library's
        `load_lora_weights` instead. By default the adapters are merged into the weights.
      dtype: the dtype to round the floating-point weights to. By default nothing is rounded: each has the dtype that it
        had in the checkpoint if its values still fit in that, and otherwise the dtype that it has in `model`.
      max_shard_size: the size in bytes above which the weights are split into several files. timm reads only one.

    Raises:
      ConversionError: if the model did not come from those libraries, if its config cannot describe one of your
        edits, or if the folder cannot be written.

    Examples:
      >>> import transformers
      >>> config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
      >>> model = converters.load_model(transformers.ResNetModel(config))
      >>> converters.save_pretrained(model, "tuned")
      >>> type(transformers.AutoModel.from_pretrained("tuned")).__name__
      'ResNetModel'
    """
    source = source_of(model)
    if source is None or source.pretrained is None or (source.pretrained.library == "peft" and not adapter):
        raise ConversionError(
            "`save_pretrained` needs a whole model from `from_pretrained`, or one of transformers, timm or diffusers "
            "that its config can build. For any other, use `export_weights` or `save_model`."
        )
    path, library = Path(folder).expanduser(), source.pretrained.library
    model, pretrained, files = split_off_head(model, source.pretrained, dtype)
    files = for_folder(files, path)
    if adapter:
        config, factors = peft_adapter(model, pretrained, dtype)
        if library == "diffusers":
            contents = diffusers_lora(config, factors, pretrained)
            write_once(model, lambda: _write_file(path / LORA_WEIGHTS, contents))
        else:
            files[_ADAPTER_CONFIG] = _as_json(config)
            write_once(model, lambda: _write_adapter(path, factors, files, pretrained))
        return

    merged = with_merged_adapters(model, lazily=True)
    pretrained = for_todays_code(merged, pretrained)
    tensors = lazy_weights(merged, "torch", dtype)
    config = config_for({name: tensor.shape for name, tensor in tensors.items()}, pretrained)
    _untie_or_drop(tensors, dict(pretrained.tied), config)
    if pretrained.left_out:  # transformers computes these again, which is right only if they have not been trained
        for name in unchanged_weights(merged, pretrained).intersection(pretrained.left_out):
            tensors.pop(name, None)
    if library == "transformers":
        set_everywhere(config, "dtype", reader_dtype(tensors))

    files[CONFIG] = _as_json(config)
    if pretrained.generation_config:
        files["generation_config.json"] = _as_json(json.loads(pretrained.generation_config))
    shard_size = math.inf if library == "timm" else max_shard_size
    stored = as_in_checkpoint(tensors, pretrained)
    write_tensors_once(model, stored, lambda stored: _write_model(path, stored, files, _WEIGHTS[library], shard_size))


def _untie_or_drop(tensors: dict[str, LazyArray], tied: dict[str, str], config: Config) -> None:
    """Drops the copies that transformers will tie again, unless a replaced layer has made one differ."""
    copies = [name for name, original in tied.items() if name in tensors and original in tensors]
    if all(_are_equal(gather(tensors[name]), gather(tensors[tied[name]])) for name in copies):
        for name in copies:
            del tensors[name]
    else:
        set_everywhere(config, "tie_word_embeddings", False)


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b) or np.array_equal(a, b, equal_nan=True)  # the second makes copies of both


def _write_adapter(folder: Path, tensors: LazyTensors, files: Files, pretrained: Pretrained) -> None:
    def refuse_another_base() -> None:
        if fingerprint(folder) not in ("", pretrained.fingerprint):
            raise ConversionError(
                printable(
                    f"{folder} holds another model than the checkpoint that these adapters belong to, and transformers "
                    "would apply them on top of that. Use another folder."
                )
            )
        has_local_base = pretrained.fingerprint and os.path.isabs(pretrained.name)
        if has_local_base and fingerprint(Path(pretrained.name)) not in ("", pretrained.fingerprint):
            raise ConversionError(
                printable(
                    f"The checkpoint in the folder {pretrained.name} has changed since this model was converted from "
                    "it, so the adapters no longer belong to it. Save the merged model instead, without `adapter=True`."
                )
            )

    make_folder(folder)
    with replacing(folder / _ADAPTER_WEIGHTS, check=refuse_another_base) as partial:
        write_safetensors(tensors, partial, "torch")
        _write_files(files, partial.parent)


def _write_model(folder: Path, tensors: LazyTensors, files: Files, stem: str, max_shard_size: float) -> None:
    def refuse_adapters() -> None:
        if (folder / _ADAPTER_CONFIG).exists():
            message = f"{folder} holds adapters, which transformers would apply on top of these weights."
            raise ConversionError(printable(f"{message} Use another folder."))

    shards = _in_shards(tensors, max_shard_size)
    entry = folder / (f"{stem}.safetensors" if len(shards) == 1 else f"{stem}.safetensors.index.json")
    make_folder(folder)
    with replacing(entry, stale=stem + _ANY_ENDING, check=refuse_adapters) as partial:
        _write_files(files, partial.parent)
        if len(shards) == 1:
            write_safetensors(tensors, partial, "torch")
        else:
            _write_shards(shards, stem, partial)


def _write_shards(shards: Sequence[LazyTensors], stem: str, index: Path) -> None:
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(shard, index.with_name(file), "torch")
        weight_map |= dict.fromkeys(shard, file)
    total_size = sum(tensor.nbytes for shard in shards for tensor in shard.values())
    index.write_bytes(_as_json({"metadata": {"total_size": total_size}, "weight_map": weight_map}))


def _in_shards(tensors: LazyTensors, max_size: float) -> Sequence[LazyTensors]:
    shards: list[dict[str, LazyArray | np.ndarray]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > max_size:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards


def _write_file(path: Path, contents: bytes) -> None:
    make_folder(path.parent)
    with replacing(path) as partial:
        partial.write_bytes(contents)


def _write_files(files: Files, folder: Path) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(contents)


def _as_json(contents: dict) -> bytes:
    return (json.dumps(contents, indent=2, sort_keys=True) + "\n").encode()
