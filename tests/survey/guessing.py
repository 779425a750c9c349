"""Guesses a model's inputs from the names of its parameters. The model decides, by running on them or not."""

import inspect
import re

import torch
from shrinking import LENGTH, WIDTH
from torch.overrides import TorchFunctionMode

from converters.common.frameworks import is_from_transformers

EXAMPLE_BATCH, OTHER_BATCH = 2, 3
_SIDE = 16
_BATCH = "batch"
"""Stands for the batch size in a shape."""

_SIGNALS = "sample hidden_states x z latents mel mel_spec pixel_values pixel_values_videos inputs_embeds"
_SIGNALS += " controlnet_cond control_hidden_states context_latents image_latents prompt_pixel_values"
_SIGNALS += " input_features input_values"
_USUAL = "encoder_hidden_states timestep pooled_projections img_ids txt_ids img_shapes num_frames height width"
"""These have a default of None, and yet most models that take them need them."""


def _shape(sizes, batch):
    return [batch if size == _BATCH else size for size in sizes]


def _floats(*sizes):
    return lambda batch: torch.randn(_shape(sizes, batch))


def _integers(low, high, *sizes):
    return lambda batch: torch.randint(low, high, _shape(sizes, batch))


def _mask(batch):
    return torch.arange(LENGTH) < LENGTH - torch.arange(batch)[:, None]


def _numbers(settings, pattern):
    """The settings with such a name, also in the parts of a config."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _numbers(value, pattern)
        elif re.fullmatch(pattern, str(name)) and type(value) is int:
            yield value


def _signals(settings):
    """Images, videos, rows of patches and sounds."""
    named = _numbers(settings, r"(in|num|input|audio|io|latent)_channels|in_visual_dim|\w*mel\w*|latent_dim")
    sides = [side for side in _numbers(settings, r"(sample|image)_(size|height)") if side <= 64][:1] or [_SIDE]
    for channels in list(dict.fromkeys([*named, 3, WIDTH, 1]))[:4]:
        for side in dict.fromkeys([*sides, 32]):
            yield _floats(_BATCH, channels, side, side)
            yield _floats(_BATCH, channels, 5, side, side)
            yield from (_floats(_BATCH, frames, channels, side, side) for frames in (4, 5))
        yield _floats(_BATCH, channels, 1, 32, 32)
        yield _floats(_BATCH, _SIDE, channels)
        yield _floats(_BATCH, channels, _SIDE if channels > 2 else 1024)
        yield _floats(_BATCH, 2, 4, 4, channels)


def _patches(settings):
    """A tower for any resolution takes the patches of all its images in one row."""
    for patch in _numbers(settings, "patch_size"):
        for sizes in ((6 * patch**2,), (3 * patch**2,), (3, patch, patch)):
            yield lambda batch, sizes=sizes: torch.randn(batch * 16, *sizes)


def _candidates(name, settings):
    """Each makes the input for a batch size."""
    if name in _SIGNALS.split():
        if "spatial_merge_size" in settings:
            return list(_patches(settings))
        return [*_signals(settings), *_patches(settings), _floats(_BATCH, 3, 8 * _SIDE, 8 * _SIDE)]
    if re.fullmatch(r"\w*timestep\w*|guidance|fps|\w*seconds", name):
        return [_integers(1, 50, _BATCH), torch.rand]
    if name.endswith("input_ids"):
        return [_integers(3, 30, _BATCH, LENGTH)]
    if name.endswith("mask"):
        return [_mask, _floats(1, 1, _SIDE, _SIDE)]
    if name.endswith("grid_thw"):
        return [lambda batch: torch.tensor([[1, 4, 4]] * batch)]
    match name:
        case "class_labels":
            return [_integers(0, 4, _BATCH)]
        case "img_ids" | "txt_ids":
            return [_integers(0, 4, _SIDE if name == "img_ids" else LENGTH, axes) for axes in (3, 4)]
        case "position_ids":
            return [_integers(0, 4, _SIDE + LENGTH, 3)]
        case "img_shapes":
            return [lambda batch: [(1, 4, 4)]]
        case "num_frames" | "height" | "width":
            return [lambda batch: 1 if name == "num_frames" else 4]
        case "original_size" | "target_size" | "crop_coords" | "added_time_ids":
            return [_integers(1, 50, _BATCH, count) for count in (2, 1)]
        case "past_values":
            return [_floats(_BATCH, size, *rest) for size in _numbers(settings, "context_length") for rest in ([1], [])]
    widths = dict.fromkeys([WIDTH, *_numbers(settings, r"(cross_attention|joint_attention|text|caption)\w*")])
    return [_floats(_BATCH, *middle, width) for width in widths for middle in ([LENGTH], [], [1])]


def run_source(model, inputs):
    """On copies of the inputs, and without transformers' cache, which a converted model's call lacks too."""
    copies = {name: x.clone() if torch.is_tensor(x) else x for name, x in inputs.items()}
    if not is_from_transformers(model):
        return model(**copies)
    from converters.frontends.transformers.patches import without_cache

    with without_cache(model):
        return model(**copies)


class _Steps(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


def _trial(model, makers):
    """How many steps the model takes with these inputs, and the error that stops it."""
    inputs = {name: make(OTHER_BATCH) for name, make in makers.items()}
    with torch.no_grad(), _Steps() as steps:
        try:
            run_source(model, inputs)
        except Exception as error:
            return steps.count, f"{type(error).__name__}: {error}"
    return steps.count, None


def guess_inputs(model, settings):
    """Returns a function that makes the inputs for a batch size.

    It changes one input at a time, and keeps each change with which the model gets further.
    """
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p for p in parameters if p.default is p.empty or p.default is None]
    named = [p for p in named if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    candidates = {p.name: _candidates(p.name, settings) for p in named if not re.search("cache|labels$", p.name)}
    candidates |= {p.name: _candidates(p.name, settings) for p in named if p.name == "class_labels"}
    first = [p.name for p in named if p.default is p.empty or p is named[0] or p.name in _USUAL.split()]
    makers = {name: candidates[name][0] for name in first if candidates.get(name)}
    furthest, error = _trial(model, makers)
    while error:
        before = furthest
        for name, make in ((name, make) for name, choices in candidates.items() for make in choices):
            steps, new_error = _trial(model, makers | {name: make})
            if steps > furthest or not new_error:
                makers, furthest, error = makers | {name: make}, steps, new_error
            if not error:
                break
        if error and furthest == before:
            raise LookupError(f"no guess at its inputs fits ({error})")
    return lambda batch: {name: make(batch) for name, make in makers.items()}
