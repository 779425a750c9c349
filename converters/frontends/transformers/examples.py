"""Makes example inputs from a model's config and the names of its parameters.

The config only suggests shapes. The model decides, by running on them or not.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers.utils import find_labels

from converters.common.errors import ConversionError, printable
from converters.frontends.torch.live.exporting import cause_of
from converters.frontends.torch.live.inputs import device_of, example_for, tensors_of
from converters.frontends.transformers.running import Inputs, encoding_once, parameters_of, run, setting_of, try_to_run
from converters.frontends.transformers.stand_ins import FILL_VALUES, stand_in_for

# All differ, so that a size tells which axis it belongs to.
_BATCH, _CHOICES, _TARGET_LENGTH, _LENGTH, _FRAMES, _SAMPLES = 2, 3, 6, 11, 101, 8001
_IMAGE_SIZE = 224

_MODALITIES = ("input_ids", "pixel_values", "input_values", "input_features")


def example_inputs(module: Any, args: tuple, kwargs: Mapping[str, Any], image_size: Any = None) -> Inputs:
    """The user's examples, or else new ones, with the masks, token types and labels that the model also takes."""
    with torch.random.fork_rng([]), encoding_once(module):
        torch.manual_seed(0)
        if args or kwargs:
            inputs = example_for(module, args, dict(kwargs), None).by_name
            outputs = try_to_run(module, inputs)
        else:
            inputs, outputs = _main_inputs(module, image_size)
        if outputs is None:
            return inputs  # the capture will say what is wrong with them
        return inputs | _masks(module, inputs) | _labels(module, inputs, outputs)


def _main_inputs(module: Any, image_size: Any) -> tuple[Inputs, Any]:
    """With their outputs. It tries the main input alone, and then with the other modalities that the model takes."""
    parameters = parameters_of(module)
    names = [name for name in _MODALITIES if name in parameters]
    for_decoder: list[Inputs] = [{}]  # a classifier's decoder reads the encoder's tokens
    if module.config.is_encoder_decoder and "decoder_input_ids" in parameters:
        for_decoder.insert(0, {"decoder_input_ids": _token_ids(module, (_BATCH, _TARGET_LENGTH))})

    cause = f"its main input, `{module.main_input_name}`, is not text, an image or audio"
    groups = [(name,) for name in names if name == module.main_input_name] + [tuple(names)]
    for decoder, group in itertools.product(for_decoder, filter(None, dict.fromkeys(groups))):
        for tensors in itertools.product(*(_candidates(module, name, image_size) for name in group)):
            inputs = dict(zip(group, tensors, strict=True)) | decoder
            try:
                return inputs, run(module, inputs)
            except Exception as error:
                cause = f"for { ({name: tuple(x.shape) for name, x in inputs.items()}) } {cause_of(error)}"
    raise ConversionError(
        printable(f"Cannot make example inputs for this {type(module).__name__}: {cause}. ")
        + "Pass some, as in `example_kwargs=processor(..., return_tensors='pt')`."
    )


def _candidates(module: Any, name: str, image_size: Any) -> Iterator[torch.Tensor]:
    if name == "input_ids":
        is_multiple_choice = type(module).__name__.endswith("ForMultipleChoice")
        yield _token_ids(module, (_BATCH, _CHOICES, _LENGTH) if is_multiple_choice else (_BATCH, _LENGTH))
        return
    for shape in _image_shapes(module, image_size) if name == "pixel_values" else _audio_shapes(module, name):
        if all(isinstance(size, int) for size in shape):  # or else the config lacks a setting
            yield torch.randn(_BATCH, *shape).to(device_of(module), module.dtype)


def _image_shapes(module: Any, preferred: Any) -> Iterator[tuple]:
    channels = setting_of(module, "num_channels") or 3
    for size in filter(None, [preferred, setting_of(module, "image_size") or _IMAGE_SIZE]):
        height, width = (size, size) if isinstance(size, int) else size[-2:]
        yield setting_of(module, "num_frames"), channels, height, width
        yield channels, height, width


def _audio_shapes(module: Any, name: str) -> Iterator[tuple]:
    bins = setting_of(module, "num_mel_bins", "feature_size", "input_feat_per_channel", "feature_projection_input_dim")
    if name == "input_values":
        yield setting_of(module, "max_length"), bins
        yield (_SAMPLES,)
        yield setting_of(module, "audio_channels") or 1, _SAMPLES
        return
    yield _FRAMES, bins
    yield bins, _FRAMES
    if positions := setting_of(module, "max_source_positions"):  # the length is fixed, and a convolution halves it
        yield bins, 2 * positions


def _token_ids(module: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """Ordinary tokens, and then the end token, at which some models pool."""
    vocabulary = setting_of(module, "vocab_size") or 2
    special = [setting_of(module, f"{kind}_token_id") for kind in ("eos", "pad", "bos")]
    ordinary = torch.tensor([token for token in range(min(vocabulary, 32)) if token not in special] or [0])
    most = setting_of(module, "max_position_embeddings", "max_target_positions") or 0
    length = min(shape[-1], most - 3) if most > 4 else shape[-1]  # some models skip their first positions
    ids = ordinary[torch.randint(len(ordinary), (*shape[:-1], length))]
    if isinstance(special[0], int) and special[0] < vocabulary:
        ids[..., -1] = special[0]
    return ids.to(device_of(module))


def _masks(module: Any, inputs: Inputs) -> Inputs:
    """Those with a value that is as good as leaving them out."""
    found = {}
    for name in FILL_VALUES:
        if name in inputs or name not in parameters_of(module):
            continue
        for shape in _mask_shapes(name, inputs):
            mask = torch.full(shape, FILL_VALUES[name], device=device_of(module))
            # A model may skip a mask that hides nothing, and then takes one of any shape.
            hiding = mask * (torch.arange(shape[-1], device=mask.device) < shape[-1] // 2)
            fits = try_to_run(module, inputs | {name: hiding}) is not None
            if fits and stand_in_for(module, name, inputs | {name: mask}):
                found[name] = mask
                break
    return found


def _mask_shapes(name: str, inputs: Inputs) -> Iterator[tuple[int, ...]]:
    if name == "decoder_attention_mask":
        masked: tuple[str, ...] = ("decoder_input_ids",)
    elif name == "pixel_mask":
        masked = ("pixel_values",)
    else:
        masked = ("input_ids", "input_values", "input_features")
    for x in [inputs[other] for other in masked if other in inputs][:1]:
        if not x.is_floating_point() or x.ndim == 2:
            yield x.shape
        else:  # without the axis of features, wherever that is
            yield x.shape[:1] + x.shape[2:]
            yield x.shape[:-1]


def _labels(module: Any, inputs: Inputs, outputs: Any) -> Inputs:
    names = find_labels(type(module))
    if not names or not inputs.keys().isdisjoint(names):
        return {}
    for labels in _label_candidates(module, inputs, outputs):
        found = {name: labels.clone().to(device_of(module)) for name in names}
        with contextlib.suppress(Exception):
            if tensors_of(run(module, inputs | found))[0].ndim == 0:  # the loss comes first
                return found
    return {}


def _label_candidates(module: Any, inputs: Inputs, outputs: Any) -> Iterator[torch.Tensor]:
    logits = outputs["logits"] if isinstance(outputs, Mapping) and "logits" in outputs else tensors_of(outputs)[0]
    task, problem = type(module).__name__, getattr(module.config, "problem_type", None)
    if task.endswith("ForCTC"):
        yield torch.ones(len(logits), _TARGET_LENGTH, dtype=torch.int64)
    if logits.ndim == 2 and logits.shape[1] == 1:
        yield torch.zeros(len(logits))
    if logits.ndim == 2 and problem in ("regression", "multi_label_classification"):
        yield torch.zeros(logits.shape)
    if logits.ndim == 4 and "pixel_values" in inputs:  # a class for each pixel
        yield torch.zeros(inputs["pixel_values"][:, 0].shape, dtype=torch.int64)
    yield torch.zeros(logits.shape[:-1], dtype=torch.int64)
