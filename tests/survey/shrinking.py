"""Makes any model's settings small, going only by their names. The model decides whether the result is any good."""

import contextlib
import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

WIDTH, INNER, HEADS, VOCABULARY, LENGTH = 32, 48, 2, 128, 7

_DEPTH = re.compile(r".*(layers?|depths?|blocks|layers_per_\w*block|blocks_per_stage|layers_in_\w+)")
_HEADS = re.compile(r".*heads?|num_heads_\w+")
_SHARED_HEADS = re.compile(r".*(key_value|kv|query_groups).*")
_HEAD_WIDTH = re.compile(r".*(head_dim|head_size|d_kv|d_head|dim_heads?|kv_channels)")
_PART_OF_HEAD = re.compile(r".*(rope_head_dim|nope_head_dim|rotary_dim|rope_section|axes_dims?.*|rope_(axes_)?dim.*)")
_INNER = re.compile(r".*(intermediate|ffn|ff_|d_ff|dff|inner|mlp_dim|feedforward|feed_forward).*")
_WIDTH = re.compile(
    r".*(hidden|dim|channel|d_model|d_embed|d_ssm|embd|embed\w*_size|width|rank|state|features|filters|(proj|output)\w*_size).*"
    r"|ch|chs"
)
_NO_WIDTH = re.compile(r".*(sample|image|base|max|patch|grid)_width|.*(mult|ratio|factor|indices|ids|idx|kernel|mel).*")
_STAGES = re.compile(r"\w*block_out_channels|(ch|dim)_mult|\w*(rates|ratios)")
_LIMITS = {
    r".*(vocab|codebook)\w*_size\w*|\w*vocab_offset|\w*vocab|num_(vq|vector)_embed\w+|\w*hash_buckets": VOCABULARY,
    r"(?!index)\w*(per_tok|per_token|top_?k|(selected|activated|active)_experts)|moe_k": 2,
    r"\w*shared_experts?|topk_group|n_groups?|\w+_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"\w*expand|\w*layer_offset|[HL]_cycles": 1,
    r"\w*layer_period": 2,
    r"\w*experts": 4,
    r"(ch|dim|\w*c)_mults?|channel_multipl\w+": 2,
    r"\w*norm_num_groups|groups": 4,
    r"sliding_window\w*|\w*chunk_size|local_attention|attention_window": 8,
    r"\w*num_queries|num_query_tokens|\w*proposals": 6,
    r"sample_frames": 17,
    r"max_text_seq_length|text_len\w*": LENGTH,
    r"num_frames|video_length|frames_per_clip|num_codebooks|num_quantizers": 4,
    r"max_position_embeddings|n_positions|max_seq_len\w*": 512,
    r"max_source_positions|max_length|num_labels|num_classes": 50,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}


class Recipe(NamedTuple):
    widths: Callable | None
    has_two_stages: bool = False
    has_small_images: bool = True
    width: int = WIDTH


def shrunk(settings, recipe):
    """`settings` is a dict, and may hold further dicts and dataclasses."""
    small = {name: _shrunk_value(str(name), value, settings, recipe) for name, value in settings.items()}
    if "out_indices" in small and "stage_names" in small:  # a backbone works these out from the indices
        small = {name: x for name, x in small.items() if name not in ("stage_names", "out_features")}
    if recipe.widths is _flat:
        small |= _parts_of_head(settings, _head_width(settings), recipe)
    small |= _fewer_layers(settings, small)
    if recipe.has_two_stages:
        small |= _two_stages(small)
    if recipe.has_small_images:
        small |= _smaller_images(settings)
    return small


def _shrunk_value(name, value, settings, recipe):
    if name in ("id2label", "label2id", "pretrained_cfg", "feature_cfg"):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value)(**shrunk(vars(value), recipe))
    if isinstance(value, dict):
        # A rotary embedding's settings lie apart from those of the heads.
        parts = _parts_of_head(value, _head_width(settings), recipe) if recipe.widths is _flat else {}
        return shrunk(value, recipe) | parts
    return _map(lambda size: _size(name, size, settings, recipe), value)


def _map(change, value):
    if type(value) in (list, tuple):
        return type(value)(_map(change, item) for item in value)
    return change(value) if type(value) is int else value


def _size(name, size, settings, recipe):
    if re.search(r"token_(ids?|index)|_tokens$|(pad|bos|eos|unk|mask)_(index|idx|id)$", name) and "num" not in name:
        return size if size < VOCABULARY else VOCABULARY - 1 - size % 47
    for pattern, limit in _LIMITS.items():
        if re.fullmatch(pattern, name):
            return min(size, limit)
    if _DEPTH.fullmatch(name):
        if any(type(x) in (list, tuple) and len(x) == settings[name] for x in settings.values()):
            return size  # it counts the items of a list
        is_whole_depth = isinstance(settings[name], int) and not re.search("_per_|blocks|single|refiner", name)
        return min(size, 2 if is_whole_depth else 1)
    if recipe.widths is None or _NO_WIDTH.fullmatch(name):
        return size
    return recipe.widths(name, size, settings, recipe.width)


def _flat(name, size, settings, width):
    """All widths become the same, so those that had to be equal still are."""
    if _SHARED_HEADS.fullmatch(name) and _HEADS.fullmatch(name):
        return 1 if size < (_heads(settings) or 0) else min(size, HEADS)
    if _HEADS.fullmatch(name):
        return min(size, HEADS)
    if _HEAD_WIDTH.fullmatch(name):
        return min(size, width // HEADS)
    if _INNER.fullmatch(name):
        return min(size, INNER)
    return min(size, width) if _WIDTH.fullmatch(name) else size


def _divided(name, size, settings, _):
    """There are fewer heads of the same width, so the widths keep their ratios."""
    heads = _heads(settings) or 8
    divisor = heads // 2 if heads % 2 == 0 else heads
    if _HEAD_WIDTH.fullmatch(name) or _PART_OF_HEAD.fullmatch(name):
        return size
    if _HEADS.fullmatch(name):
        return max(size // divisor, min(size, 1))
    if _INNER.fullmatch(name) and size > 256:
        return 256
    return size // divisor if _WIDTH.fullmatch(name) and size >= 64 and size % divisor == 0 else size


def _first(settings, pattern):
    return next((x for name, x in settings.items() if re.fullmatch(pattern, str(name)) and type(x) is int), None)


def _heads(settings):
    return _first(settings, r"(num_attention|num|n|encoder_attention)_heads?")


def _head_width(settings):
    width, heads = _first(settings, "hidden_size|dim|n_embd"), _heads(settings)
    return _first(settings, "(attention_)?head_dim") or (width // heads if width and heads else None)


def _parts_of_head(settings, head_width, recipe):
    """Rotary embeddings divide a head into parts, which must keep their share of it."""
    parts = {}
    for name, value in settings.items():
        if not _PART_OF_HEAD.fullmatch(str(name)) or not value:
            continue
        if type(value) is int:
            parts[name] = recipe.width // HEADS // 2
        elif isinstance(value, list | tuple):
            total = sum(value) * (recipe.width // HEADS) // (head_width or sum(value))
            each = max(1, total // len(value) // 2 * 2)
            parts[name] = type(value)([total - each * (len(value) - 1), *[each] * (len(value) - 1)])
    if "qk_rope_head_dim" in parts and settings.get("head_dim") == settings["qk_rope_head_dim"]:
        parts["head_dim"] = parts["qk_rope_head_dim"]
    return parts


def _fewer_layers(settings, small):
    """Where settings have an item for each layer, this keeps one layer of each kind."""
    depth_name = next((name for name in ("num_hidden_layers", "num_layers") if type(settings.get(name)) is int), None)
    if depth_name is None or (depth := settings[depth_name]) <= 2 or "depths" in settings:
        return {}
    lists = {name: x for name, x in small.items() if isinstance(x, list | tuple)}
    by_layer = {name: x for name, x in lists.items() if len(x) == depth}
    kinds = [repr([x[index] for x in by_layer.values()]) for index in range(depth)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:4]
    taps = max((len(x) for name, x in lists.items() if str(name).endswith("out_indices")), default=0)
    kept = kept if len(kept) > 1 else list(range(max(2, taps)))
    changes = {name: type(x)(x[index] for index in kept) for name, x in by_layer.items()}
    # Other lists name some of the layers.
    for name, items in lists.items():
        is_indices = re.search("layer|indices|indexes", name) and all(type(item) is int for item in items)
        if is_indices and name not in by_layer:
            moved = [kept.index(item) for item in items if item in kept] or [len(kept) - 1] * bool(items)
            changes[name] = list(range(1, len(items) + 1)) if name.endswith("out_indices") else moved
    if isinstance(special := small.get("per_layer_config"), dict):
        changes["per_layer_config"] = {kept.index(int(at)): x for at, x in special.items() if int(at) in kept}
    return changes | {depth_name: len(kept)}


def _two_stages(settings):
    """Keeps the first and the last item of each setting that has one for each stage, or for each step between two."""
    lists = {name: x for name, x in settings.items() if type(x) in (list, tuple)}
    stages = max((len(x) for name, x in lists.items() if _STAGES.fullmatch(str(name))), default=0)
    if stages <= 2 or "out_indices" in settings:
        return {}
    staged = {name: x for name, x in lists.items() if not re.search("size$|rope|mean|std|axes", str(name))}
    ends = {name: x[:1] + x[-1:] for name, x in staged.items() if len(x) == stages}
    return ends | {name: x[:1] for name, x in staged.items() if len(x) == stages - 1}


def _smaller_images(settings):
    patch = settings.get("patch_size")
    patch = patch[-1] if isinstance(patch, list | tuple) else patch
    has_stages = any(isinstance(settings.get(name), list | tuple) for name in ("depths", "hidden_sizes"))
    side = 64 if has_stages or not isinstance(patch, int) else 4 * patch
    names = ("image_size", "img_size", "sample_size", "sample_height", "sample_width")
    return {name: _map(lambda size: min(size, side), settings[name]) for name in names if name in settings}


RECIPES = (
    Recipe(_flat, has_two_stages=True),
    Recipe(_flat),
    Recipe(_flat, width=256),
    Recipe(_divided),
    Recipe(_flat, has_small_images=False),
    Recipe(None),
)
"""Each changes less than the one before, since a model may insist on some of its settings."""


class TooLarge(Exception):
    pass


@contextlib.contextmanager
def at_most_weights(limit):
    """Stops a constructor that makes more, before it has filled them."""
    total = 0

    def count(module, name, weight):
        nonlocal total
        total += weight.numel()
        if total > limit:
            raise TooLarge(f"it has over {limit:,} weights")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def remove_repeats(model, inputs):
    """Takes out each numbered block that looks like an earlier one beside it, where the model runs without it."""
    for parent in list(model.modules()):
        blocks = parent._modules
        looks = {name: repr(block) for name, block in blocks.items() if name[-1].isdigit() and block and block._modules}
        firsts = {look: name for name, look in reversed(looks.items())}
        kept = {name: block for name, block in blocks.items() if name not in looks or firsts[looks[name]] == name}
        if len(kept) == len(blocks):
            continue
        is_list = all(map(str.isdigit, kept))
        parent._modules = {str(index): block for index, block in enumerate(kept.values())} if is_list else kept
        try:
            torch.autograd.grad(model(**inputs).sum(), list(model.parameters()), allow_unused=True)
        except Exception:
            parent._modules = blocks
