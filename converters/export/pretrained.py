"""`save_pretrained`: a folder that Hugging Face's transformers loads."""

import json
import os
from pathlib import Path

import numpy as np
from flax.typing import Dtype

from converters.adapters.merging import with_merged_adapters
from converters.common.errors import ConversionError, printable
from converters.common.processes import write_once
from converters.export.baseline import unchanged_weights
from converters.export.configs import Config, config_for, for_todays_code, reader_dtype, set_everywhere
from converters.export.files import write_safetensors
from converters.export.peft import peft_adapter
from converters.export.replacing import make_folder, replacing
from converters.export.weights import export_weights
from converters.formats.fingerprints import fingerprint
from converters.graph.checkpoint_layout import as_in_checkpoint
from converters.graph.provenance import Pretrained
from converters.model.interface import source_of
from converters.model.module import Model

Tensors = dict[str, np.ndarray]

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER_WEIGHTS, _ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_ANY_WEIGHTS = r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"


def save_pretrained(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    adapter: bool = False,
    dtype: Dtype | None = None,
    max_shard_size: int = 5 * 10**9,
) -> None:
    """Writes a model as a folder that transformers can load.

    If you have changed the number of labels, tokens or blocks, the config follows. Only a changed stack of blocks needs
    transformers and PyTorch, to try the new config.

    The folder is replaced as a whole. If the disk fills up, an earlier model in it stays intact, and neither a kill nor
    another save at the same time leaves a mixture of two models.

    Args:
      model: a model from `from_pretrained`. You may have trained it, or saved and loaded it.
      folder: the folder to write. Weights from an earlier save are replaced, and other files, such as a tokenizer's,
        are left alone.
      adapter: whether to write only the adapters, for `peft.PeftModel.from_pretrained`. Each layer that differs from
        the original checkpoint is included, such as a new head. By default the adapters are merged into the weights.
      dtype: the dtype to round the floating-point weights to. By default nothing is rounded: each has the dtype that it
        had in the checkpoint if its values still fit in that, and otherwise the dtype that it has in `model`.
      max_shard_size: the size in bytes above which the weights are split into several files.

    Raises:
      ConversionError: if the model did not come from transformers, if its config cannot describe one of your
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
    if source is None or source.pretrained is None:
        raise ConversionError(
            "`save_pretrained` needs a whole model from `from_pretrained`, as only that has a config. For any other, "
            "use `export_weights` or `save_model`."
        )
    pretrained, path = source.pretrained, Path(folder).expanduser()
    if adapter:
        config, tensors = peft_adapter(model, pretrained, dtype)
        write_once(model, lambda: _write_adapter(path, tensors, config, pretrained))
        return

    merged = with_merged_adapters(model)
    pretrained = for_todays_code(merged, pretrained)
    tensors = export_weights(merged, "torch", dtype=dtype)
    config = config_for({name: tensor.shape for name, tensor in tensors.items()}, pretrained)
    _untie_or_drop(tensors, dict(pretrained.tied), config)
    if pretrained.left_out:  # transformers computes these again, which is right only if they have not been trained
        for name in unchanged_weights(merged, pretrained).intersection(pretrained.left_out):
            tensors.pop(name, None)
    set_everywhere(config, "dtype", reader_dtype(tensors))

    documents = {"config.json": config}
    if pretrained.generation_config:
        documents["generation_config.json"] = json.loads(pretrained.generation_config)
    write_once(model, lambda: _write_model(path, as_in_checkpoint(tensors, pretrained), documents, max_shard_size))


def _untie_or_drop(tensors: Tensors, tied: dict[str, str], config: Config) -> None:
    """Drops the copies that transformers will tie again, unless a replaced layer has made one differ."""
    copies = [name for name, original in tied.items() if name in tensors and original in tensors]
    if all(np.array_equal(tensors[name], tensors[tied[name]], equal_nan=True) for name in copies):
        for name in copies:
            del tensors[name]
    else:
        set_everywhere(config, "tie_word_embeddings", False)


def _write_adapter(folder: Path, tensors: Tensors, config: Config, pretrained: Pretrained) -> None:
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
        _write_json(config, partial.with_name(_ADAPTER_CONFIG))


def _write_model(folder: Path, tensors: Tensors, documents: dict[str, Config], max_shard_size: int) -> None:
    def refuse_adapters() -> None:
        if (folder / _ADAPTER_CONFIG).exists():
            message = f"{folder} holds adapters, which transformers would apply on top of these weights."
            raise ConversionError(printable(f"{message} Use another folder."))

    shards = _in_shards(tensors, max_shard_size)
    entry = folder / (_WEIGHTS if len(shards) == 1 else _INDEX)
    make_folder(folder)
    with replacing(entry, stale=_ANY_WEIGHTS, check=refuse_adapters) as partial:
        for name, document in documents.items():
            _write_json(document, partial.with_name(name))
        if len(shards) == 1:
            write_safetensors(tensors, partial, "torch")
        else:
            _write_shards(shards, partial)


def _write_shards(shards: list[Tensors], index: Path) -> None:
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(shard, index.with_name(file), "torch")
        weight_map |= dict.fromkeys(shard, file)
    total_size = sum(tensor.nbytes for shard in shards for tensor in shard.values())
    _write_json({"metadata": {"total_size": total_size}, "weight_map": weight_map}, index)


def _in_shards(tensors: Tensors, max_size: int) -> list[Tensors]:
    shards: list[Tensors] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > max_size:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards


def _write_json(contents: dict, path: Path) -> None:
    path.write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n")
