"""Prompts that only `forward` can read: those with images, and embeddings in place of ids."""

import functools
import inspect
import warnings

import jax
import numpy as np
import pytest
from flax import nnx
from generating import NEW, PROMPTS, Uncached, assert_same_tokens, converted, their_tokens
from parity import normal
from test_vision_language import IMAGE, SIZES, TEXT, as_tensors, qwen, text_with_images

from converters import ConversionError, ConversionWarning, add_lora, generate, load_model, save_model

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error:.*without a cache")

OPTIONS = {"eos_token_id": None, "pad_token_id": 1, "suppress_tokens": [IMAGE]}


def build(kind):
    if kind.startswith("Qwen"):
        return qwen(kind)
    text = TEXT | {"num_hidden_layers": 2, "head_dim": 12}
    settings = {"vision_config": SIZES | {"image_size": 8, "patch_size": 4}, "image_token_index": IMAGE}
    if kind == "Llava":
        settings["vision_config"]["model_type"] = "clip_vision_model"
        settings |= {"vision_feature_layer": -1}
    elif kind == "Gemma3":  # the tokens of an image see each other
        text |= {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
        settings |= {"mm_tokens_per_image": 4}
    else:  # all tokens of the prompt do
        settings["vision_config"]["model_type"] = "siglip_vision_model"
        settings |= {"projection_dim": 24, "hidden_size": 24}
    config = getattr(transformers, f"{kind}Config")(text_config=text, **settings)
    return getattr(transformers, f"{kind}ForConditionalGeneration")(config).eval()


def prompts(kind, rng, length, starts):
    """Each row has one image. The first row is padded on the left."""
    inputs = text_with_images(rng, length, [[(start, 4)] for start in starts])
    del inputs["labels"]
    inputs["attention_mask"][0, : starts[0] - 1] = 0
    is_image = (inputs["input_ids"] == IMAGE).astype(int)
    if kind.startswith("Qwen"):
        inputs |= {"image_grid_thw": np.array([[1, 4, 4], [1, 2, 8]]), "mm_token_type_ids": is_image}
        return inputs | {"pixel_values": normal(rng, 32, 24)}
    if kind != "Llava":
        inputs["token_type_ids"] = is_image * (kind == "Gemma3")
    return inputs | {"pixel_values": normal(rng, len(starts), 3, 8, 8)}


@functools.cache
def converted_with_images(kind):
    torch.manual_seed(0)
    source = build(kind)
    if kind.startswith("Qwen") and "mm_token_type_ids" not in inspect.signature(source.forward).parameters:
        pytest.skip("this transformers looks for the images among the token ids")
    for weight in source.parameters():
        weight.data += torch.randn_like(weight) * (0.1 if weight is source.lm_head.weight else 0.3)
    example = prompts(kind, np.random.default_rng(0), 9, [2, 1])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*image_grid_thw.*had to fix")
        return source, load_model(source, example_kwargs=as_tensors(example))


@slow
@pytest.mark.parametrize("kind", ["Llava", "Qwen2VL", "Qwen3VL", "Gemma3", "PaliGemma"])
def test_images_beside_the_text(kind, rng):
    source, model = converted_with_images(kind)
    inputs = prompts(kind, rng, 13, [4, 7])
    tokens = assert_same_tokens(source, model, inputs, **OPTIONS)
    assert not np.array_equal(
        tokens, their_tokens(source, inputs | {"pixel_values": -inputs["pixel_values"]}, **OPTIONS)
    )
    assert_same_tokens(source, model, inputs, num_beams=2, **OPTIONS)


@slow
def test_inputs_for_each_token_may_be_padded_on_the_right(rng, tmp_path):
    source, model = converted_with_images("Qwen2VL")
    save_model(model, tmp_path)
    with pytest.warns(ConversionWarning, match="image_grid_thw"):
        model = load_model(tmp_path)
    add_lora(model, rank=2, rngs=nnx.Rngs(0))
    inputs = prompts("Qwen2VL", rng, 13, [4, 7])
    expected = their_tokens(source, inputs, **OPTIONS)[:, -NEW:]
    for name in ("input_ids", "attention_mask", "mm_token_type_ids"):
        inputs[name][0] = np.roll(inputs[name][0], -3)
    tokens = nnx.jit(lambda model, x: generate(model, **x, max_new_tokens=NEW, **OPTIONS))(model, inputs)
    np.testing.assert_array_equal(tokens[:, -NEW:], expected)


@slow
def test_an_edited_model_with_images(rng):
    source, model = converted_with_images("Qwen2VL")
    model, inputs = nnx.clone(model), prompts("Qwen2VL", rng, 13, [4, 7])
    block = model.model.language_model.layers[0]
    block.mlp.act_fn = jax.nn.silu
    assert_same_tokens(source, model, inputs, **OPTIONS)
    block.self_attn = Uncached(block.self_attn)
    with pytest.warns(ConversionWarning, match="without a cache"):
        assert_same_tokens(source, model, inputs, num_beams=2, **OPTIONS)


@slow
def test_a_decoder_that_makes_a_mask_from_the_length_of_its_cache(rng):
    sizes = {"hidden_size": 24, "d_ff": 20, "d_kv": 12}
    text = sizes | {"num_heads": 2, "num_layers": 1, "vocab_size": 53}
    vision = sizes | {"num_attention_heads": 2, "num_hidden_layers": 1, "patch_embed_hidden_size": 12, "seq_len": 16}
    torch.manual_seed(0)
    config = transformers.Pix2StructConfig(text_config=text, vision_config=vision, initializer_range=0.5)
    source = transformers.Pix2StructForConditionalGeneration(config).eval()

    def patches(count):
        return {"flattened_patches": abs(normal(rng, 2, count, 14)), "attention_mask": np.ones((2, count), int)}

    model = load_model(source, example_kwargs=as_tensors(patches(5) | {"decoder_input_ids": np.full((2, 4), 3)}))
    assert len(np.unique(assert_same_tokens(source, model, patches(7), num_beams=2, eos_token_id=None))) > 3


def test_a_model_with_images_needs_them():
    with pytest.raises(ConversionError, match="needs `pixel_values`"):
        generate(converted_with_images("Llava")[1], **PROMPTS, max_new_tokens=NEW)


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("t5", marks=slow)])
def test_embeddings_in_place_of_ids(kind, rng):
    source, model = converted(kind)
    inputs = {"inputs_embeds": normal(rng, 3, 9, 24), "attention_mask": PROMPTS["attention_mask"]}
    assert_same_tokens(source, model, inputs, num_beams=2, min_new_tokens=4)
