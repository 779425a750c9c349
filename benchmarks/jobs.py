"""Ordinary fine-tuning jobs: for each a model, a batch, and what is trained."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Shaped

Batch = dict[str, Shaped[np.ndarray, "batch ..."]]

IGNORED = -100
LORA_RANK = 8
LEARNING_RATE = 1e-5


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    auto_class: str
    checkpoint: str | Callable[[Any], Any]
    """A name on the hub, or a function of the `transformers` package that gives a config, for random weights."""
    batch: Batch
    has_lora: bool = False
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """For `converters.from_pretrained`."""

    @property
    def is_padded(self) -> bool:
        return "attention_mask" in self.batch and not self.batch["attention_mask"].all()

    def fetch(self, scratch: Path) -> str:
        """Returns what to pass to `from_pretrained`, which then finds the weights on the disk."""
        import transformers

        auto_class = getattr(transformers, self.auto_class)
        if isinstance(self.checkpoint, str):
            auto_class.from_pretrained(self.checkpoint)
            return self.checkpoint
        auto_class.from_config(self.checkpoint(transformers)).save_pretrained(scratch)
        return str(scratch)


def _half_padded(rows: int, length: int) -> Bool[np.ndarray, "rows length"]:
    """One row is full, as in a batch that is padded to its longest text."""
    lengths = np.linspace(length, length / 12, rows).round()
    return np.arange(length) < lengths[:, None]


def sentences(rows: int, length: int) -> Batch:
    rng, mask = np.random.default_rng(0), _half_padded(rows, length)
    ids = rng.integers(1000, 30000, (rows, length)) * mask
    return {"input_ids": ids, "attention_mask": mask.astype(int), "labels": rng.integers(2, size=rows)}


def chats(rows: int, length: int) -> Batch:
    """The second half of each row's real tokens is the answer, which alone has labels."""
    batch = sentences(rows, length)
    lengths = batch["attention_mask"].sum(1, keepdims=True)
    is_answer = (np.arange(length) >= lengths // 2) & (np.arange(length) < lengths)
    return batch | {"labels": np.where(is_answer, batch["input_ids"], IGNORED)}


def text(rows: int, length: int) -> Batch:
    ids = np.random.default_rng(0).integers(1000, 30000, (rows, length))
    return {"input_ids": ids, "labels": ids}


def images(count: int, side: int) -> Batch:
    rng = np.random.default_rng(0)
    pixels = rng.standard_normal((count, 3, side, side), np.float32)
    return {"pixel_values": pixels, "labels": rng.integers(2, size=count)}


def clips(count: int, labels: int) -> Batch:
    features = np.random.default_rng(0).standard_normal((count, 80, 3000), np.float32)
    return {"input_features": features, "labels": text(count, labels)["labels"]}


def packed(batch: Batch) -> Batch:
    """The real tokens of a padded batch in as few rows as they fit, with a mask that keeps the texts apart."""
    length = batch["input_ids"].shape[1]
    lengths = batch["attention_mask"].sum(1)
    rows: list[list[int]] = []
    for index in np.argsort(-lengths):
        fitting = [row for row in rows if lengths[row].sum() + lengths[index] <= length]
        if fitting:
            fitting[0].append(index)
        else:
            rows.append([index])

    def pack(array: np.ndarray, padding: int) -> np.ndarray:
        joined = [np.concatenate([array[index, : lengths[index]] for index in row]) for row in rows]
        return np.stack([np.pad(row, (0, length - len(row)), constant_values=padding) for row in joined])

    texts, positions = np.indices(batch["input_ids"].shape)
    segments = pack(texts, -1)
    mask = segments[:, None, :, None] == segments[:, None, None, :]
    if batch["labels"].ndim == 2:
        labels, mask = pack(batch["labels"], IGNORED), np.tril(mask)
    else:  # the classifier reads only the first text of a row, which saves it next to nothing
        labels = batch["labels"][segments[:, 0]]
    ids = pack(batch["input_ids"], 0)
    return {"input_ids": ids, "position_ids": pack(positions, 0), "attention_mask": mask, "labels": labels}


def _vit_small(transformers: Any) -> Any:
    return transformers.ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536)


def _resnet_50(transformers: Any) -> Any:
    return transformers.ResNetConfig()


def _small_convnext(transformers: Any) -> Any:
    return transformers.ConvNextConfig(depths=[2, 2, 4, 2])


_LANGUAGE, _IMAGES = "AutoModelForCausalLM", "AutoModelForImageClassification"
_SMOLLM2, _DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
_CHATS, _TEXT = chats(6, 128), text(4, 256)  # jobs with the same batch share their peers

JOBS = (
    Job(
        "DistilBERT classifier, 16 x 64, half padding",
        "AutoModelForSequenceClassification",
        "distilbert/distilbert-base-uncased",
        sentences(16, 64),
    ),
    Job("SmolLM2 with LoRA on chats, 6 x 128, half padding", _LANGUAGE, _SMOLLM2, _CHATS, has_lora=True),
    Job(
        "The same chats with `skip_padding`",
        _LANGUAGE,
        _SMOLLM2,
        _CHATS,
        has_lora=True,
        options={"skip_padding": True},
    ),
    Job("SmolLM2 with LoRA, 2 x 256", _LANGUAGE, _SMOLLM2, text(2, 256), has_lora=True),
    Job("distilgpt2, 4 x 256", _LANGUAGE, _DISTILGPT2, _TEXT),
    Job("distilgpt2 in bfloat16, 4 x 256", _LANGUAGE, _DISTILGPT2, _TEXT, options={"dtype": "bfloat16"}),
    Job("ViT-Small, 4 x 224 x 224", _IMAGES, _vit_small, images(4, 224)),
    Job("ResNet-50, 8 x 160 x 160", _IMAGES, _resnet_50, images(8, 160)),
    Job("A small ConvNeXt, 4 x 224 x 224", _IMAGES, _small_convnext, images(4, 224)),
    Job("Whisper-tiny, 2 clips", "AutoModelForSpeechSeq2Seq", "openai/whisper-tiny", clips(2, 32)),
)
