"""Tiny random models of transformers. `scripts/list_architectures.py` lists them in the docs.

Each keeps its architecture's defaults, such as the cache, the dropout and the attention, and changes only its sizes.
"""

from typing import NamedTuple

import numpy as np

VOCABULARY, WIDTH, INNER, HEADS, POSITIONS = 53, 24, 40, 2, 64
BATCH, LENGTH, TARGET_LENGTH, CLASSES = 3, 9, 5, 4

# A setting applies to the configs that have it.
SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size",
    WIDTH: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size projection_dim",
    INNER: "intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size",
    HEADS: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads",
    POSITIONS: "max_position_embeddings n_positions max_target_positions",
    WIDTH // HEADS: "head_dim d_kv",
    1: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_key_value_heads",
}
TOKENS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0}


class Architecture(NamedTuple):
    kind: str
    """The `model_type` of its config."""
    task: str
    """What follows `AutoModelFor` in its class's name. It is empty for the bare model."""
    settings: dict


def _each(task, kinds, **settings):
    return [Architecture(kind, task, settings) for kind in kinds.split()]


_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "intermediate_size": 32}
_PATCHES = {"image_size": 16, "patch_size": 4}
_STAGES = {"hidden_sizes": [8, 12], "depths": [1, 1]}
_WAVES = {"conv_dim": [8, 12], "conv_kernel": [10, 3], "conv_stride": [5, 4], "mask_time_prob": 0.0, "layerdrop": 0.0}
_WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}

ARCHITECTURES = {
    "Text encoders": [
        *_each("SequenceClassification", "bert distilbert albert deberta-v2"),
        *_each("MaskedLM", "roberta mpnet"),
        *_each("MaskedLM", "modernbert", num_hidden_layers=2, local_attention=4),
        *_each("TokenClassification", "electra"),
        *_each("QuestionAnswering", "xlm-roberta"),
        *_each("MultipleChoice", "ernie"),
    ],
    "Decoders": [
        *_each("CausalLM", "gpt2 gpt_neox opt bloom llama qwen2 qwen3 gemma phi3 olmo2 starcoder2 granite"),
        *_each("CausalLM", "falcon"),
        *_each("CausalLM", "phi", pad_token_id=1),  # which its config lacks in transformers 5.0
        *_each("CausalLM", "gptj", rotary_dim=4),
        *_each("CausalLM", "mistral", sliding_window=4),
        *_each("CausalLM", "gemma2 gemma3_text", num_hidden_layers=2, sliding_window=4),
    ],
    "Mixtures of experts": [
        *_each("CausalLM", "mixtral", num_local_experts=5, **_EXPERTS),
        *_each("CausalLM", "qwen3_moe olmoe", num_experts=5, **_EXPERTS),
    ],
    "Encoder-decoders": _each("Seq2SeqLM", "t5 mt5 bart mbart marian pegasus"),
    "Images": [
        *_each("ImageClassification", "vit dinov2", **_PATCHES),
        *_each("ImageClassification", "deit", architectures=["DeiTForImageClassification"], **_PATCHES),
        *_each("ImageClassification", "resnet", embedding_size=6, **_STAGES),
        *_each("ImageClassification", "convnext", num_stages=2, drop_path_rate=0.1, **_STAGES),
        *_each(
            "ImageClassification", "swin", image_size=16, patch_size=2, embed_dim=8, depths=[2], num_heads=[2],
            window_size=4,
        ),
    ],
    "Audio": [
        *_each("SpeechSeq2Seq", "whisper", num_mel_bins=7, max_source_positions=10, begin_suppress_tokens=None),
        *_each("CTC", "wav2vec2", **_WAVES),
        *_each("AudioClassification", "hubert", **_WAVES),
        *_each("AudioClassification", "audio-spectrogram-transformer", max_length=36, num_mel_bins=26),
    ],
    "Text and images": _each("", "clip", vision_config=_PATCHES),
}  # fmt: skip
BY_KIND = {each.kind: each for group in ARCHITECTURES.values() for each in group}


def _small(config_class):
    defaults = config_class().to_dict()
    settings = {name: size for size, names in SIZES.items() for name in names.split() if name in defaults}
    return settings | {name: token for name, token in TOKENS.items() if name in defaults}


def tiny_model(kind, task=None, **overrides):
    """In eval mode, with every weight random."""
    import torch
    import transformers

    architecture = BY_KIND.get(kind, Architecture(kind, task, {}))
    task = architecture.task if task is None else task
    config_class = transformers.CONFIG_MAPPING[kind]
    settings = _small(config_class) | {"num_labels": CLASSES} | architecture.settings | overrides
    for name, part_class in config_class.sub_configs.items():
        settings[name] = _small(part_class) | settings.get(name, {})
    if task == "Seq2SeqLM":
        settings |= TOKENS
    if task == "QuestionAnswering":
        del settings["num_labels"]
    auto_class = getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")
    model = auto_class.from_config(config_class(**settings))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:  # a table of sines is computed again when it is loaded
                weight.add_(torch.randn_like(weight) * 0.1)
    return model.eval()


def text_batch(rng, shape=(BATCH, LENGTH)):
    """Padded on the right, to another length in each row."""
    lengths = shape[-1] - np.arange(np.prod(shape[:-1])).reshape(*shape[:-1], 1) % 3
    mask = np.arange(shape[-1]) < lengths
    ids = np.where(np.arange(shape[-1]) == lengths - 1, TOKENS["eos_token_id"], rng.integers(3, VOCABULARY, shape))
    return {"input_ids": np.where(mask, ids, TOKENS["pad_token_id"]), "attention_mask": mask.astype(np.int64)}


def inputs_for(source, task, rng):
    """A batch with labels, at sizes that `from_pretrained` has not seen."""
    config, main = source.config, source.main_input_name
    if config.model_type == "clip":
        return text_batch(rng) | {"pixel_values": rng.standard_normal((BATCH + 1, 3, 16, 16), np.float32)}
    if main == "input_ids":
        inputs = text_batch(rng, (BATCH, CLASSES, LENGTH) if task == "MultipleChoice" else (BATCH, LENGTH))
        if getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = rng.integers(0, 2, inputs["input_ids"].shape)
    else:
        inputs = {main: rng.standard_normal((BATCH, *_signal_shape(config, main)), np.float32)}

    if task == "QuestionAnswering":
        return inputs | {name: rng.integers(0, LENGTH, BATCH) for name in ("start_positions", "end_positions")}
    if task in ("Seq2SeqLM", "SpeechSeq2Seq", "CTC"):
        labels = rng.integers(3, VOCABULARY, (BATCH, TARGET_LENGTH))
        labels[0, -2:] = -100
    elif task in ("CausalLM", "MaskedLM", "TokenClassification"):
        labels = np.where(inputs["attention_mask"], rng.integers(0, CLASSES, (BATCH, LENGTH)), -100)
    else:
        labels = rng.integers(0, CLASSES, BATCH)
    return inputs | {"labels": labels}


def _signal_shape(config, name):
    if name == "pixel_values":
        return (3, 16, 16) if hasattr(config, "num_hidden_layers") else (3, 40, 56)
    if name == "input_features":
        return config.num_mel_bins, 2 * config.max_source_positions
    return (config.max_length, config.num_mel_bins) if hasattr(config, "num_mel_bins") else (403,)
