"""Models of transformers whose sizes depend on values: those that take images beside text, and some classifiers."""

import inspect

import jax
import numpy as np
import pytest
from capturing import FROM_THE_DEVICE, skip_with_an_old_exporter, strictly
from flax import nnx
from parity import assert_close, normal, randomize, to_numpy

from converters import ConversionError, ConversionWarning, load_model

transformers = pytest.importorskip("transformers")

IMAGE, START, END = 50, 49, 2
SIZES = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {"vocab_size": 53, "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": END, **SIZES}


def as_tensors(inputs):
    import torch

    return {name: torch.tensor(x) for name, x in inputs.items()}


@nnx.jit
def call(model, inputs):
    return model(**inputs)


def assert_trains_alike(source, model, inputs):
    """Compares the logits, the loss, and its gradient for the pixels."""
    given = as_tensors(inputs)
    outputs = source(**given | {"pixel_values": given["pixel_values"].requires_grad_()})
    outputs.loss.backward()

    def loss(pixels, model, inputs):
        outputs = model(**inputs | {"pixel_values": pixels})
        return outputs.loss, outputs.logits

    (value, logits), gradient = nnx.jit(nnx.value_and_grad(loss, has_aux=True))(inputs["pixel_values"], model, inputs)
    expected = outputs.loss, outputs.logits, given["pixel_values"].grad
    assert_close((value, logits, gradient), list(map(to_numpy, expected)))


def text_with_images(rng, length, rows):
    """Each of `rows` lists where its images start, and how many tokens they have."""
    ids = rng.integers(3, 40, (len(rows), length))
    for row, images in zip(ids, rows, strict=True):
        for start, tokens in images:
            row[start - 1 : start + tokens] = [START, *[IMAGE] * tokens]
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": np.where(ids == IMAGE, -100, ids)}


@pytest.mark.slow
def test_llava_takes_any_number_of_images_anywhere(torch, rng):
    skip_with_an_old_exporter()
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **SIZES)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**TEXT), image_token_id=IMAGE,
        vision_feature_layer=-1,
    )  # fmt: skip
    source = randomize(transformers.LlavaForConditionalGeneration(config).eval(), rng)
    example = text_with_images(rng, 9, [[(2, 4)]]) | {"pixel_values": normal(rng, 1, 3, 8, 8)}
    with strictly():
        model = load_model(source, example_kwargs=as_tensors(example))

    inputs = text_with_images(rng, 13, [[(1, 4), (7, 4)], [], [(5, 4)], [(9, 4)], [(2, 4)]])
    inputs["pixel_values"] = normal(rng, 5, 3, 8, 8)
    with strictly():
        assert_trains_alike(source, model, inputs)
    expected = torch.utils._pytree.tree_leaves(source(**as_tensors(inputs), use_cache=False))
    assert_close(call(model, inputs), [to_numpy(y) for y in expected if y is not None])

    inputs["input_ids"][0, 1] = 7  # as if the text had been cut
    with pytest.raises(FROM_THE_DEVICE, match="own code refuses this input"):
        jax.block_until_ready(call(model, inputs))


def qwen(kind):
    rope = {"rope_type": "default", "mrope_section": [2, 2, 2], "rope_theta": 100.0}
    vision = {"depth": 2, "num_heads": 2, "patch_size": 2, "hidden_size": 16, "intermediate_size": 12}
    text = TEXT | {"rope_parameters": rope, "head_dim": 12}
    if kind == "Qwen2VL":
        vision |= {"embed_dim": 16, "hidden_size": 24, "depth": 1}
    elif kind == "Qwen2_5_VL":
        vision |= {"out_hidden_size": 24, "window_size": 8, "fullatt_block_indexes": [1]}
    else:
        vision |= {"out_hidden_size": 24, "num_position_embeddings": 9, "deepstack_visual_indexes": [0]}
    tokens = {"image_token_id": IMAGE, "video_token_id": 51, "vision_start_token_id": START, "vision_end_token_id": 48}
    config = getattr(transformers, f"{kind}Config")(vision_config=vision, text_config=text, **tokens)
    return getattr(transformers, f"{kind}ForConditionalGeneration")(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Qwen2VL", "Qwen2_5_VL", "Qwen3VL"])
def test_a_grid_of_patches_is_fixed_and_the_text_is_not(torch, rng, kind):
    source = randomize(qwen(kind), rng)
    if "mm_token_type_ids" not in inspect.signature(source.forward).parameters:
        pytest.skip("this transformers looks for the images among the token ids")

    def inputs_with(length, rows):
        inputs = text_with_images(rng, length, rows)
        inputs |= {"pixel_values": normal(rng, 32, 24), "image_grid_thw": np.array([[1, 4, 6], [1, 4, 2]])}
        return inputs | {"mm_token_type_ids": (inputs["input_ids"] == IMAGE).astype(int)}

    with pytest.warns(ConversionWarning, match="values of `image_grid_thw`.*had to fix"):
        model = load_model(source, example_kwargs=as_tensors(inputs_with(11, [[(2, 6)], [(4, 2)]])))

    inputs = inputs_with(15, [[], [(3, 6), (11, 2)], []])
    inputs["attention_mask"][1, 0] = 0
    inputs["attention_mask"][2, 9:] = 0
    inputs["labels"][1, :2] = inputs["labels"][2, 9:] = -100
    assert_trains_alike(source, model, inputs)

    inputs["image_grid_thw"] = np.array([[1, 6, 4], [1, 4, 2]])
    with pytest.raises(ConversionError, match=r"image_grid_thw\) == \[\[1, 4, 6\]"):
        model(**inputs)
    with pytest.raises(FROM_THE_DEVICE, match="image_grid_thw"):
        jax.block_until_ready(call(model, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Bart", "T5"])
def test_a_classifier_that_selects_its_end_tokens_runs_under_jit(torch, rng, kind):
    skip_with_an_old_exporter()
    sizes = {"vocab_size": 53, "d_model": 8, "num_labels": 3, "eos_token_id": END, "decoder_start_token_id": 0}
    if kind == "Bart":
        parts = {"layers": 1, "attention_heads": 2, "ffn_dim": 12}
        sizes |= {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in parts.items()}
    else:
        sizes |= {"num_layers": 1, "num_heads": 2, "d_kv": 4, "d_ff": 12}
    config = getattr(transformers, f"{kind}Config")(**sizes)
    source = randomize(getattr(transformers, f"{kind}ForSequenceClassification")(config).eval(), rng)
    model = load_model(source)

    ids = rng.integers(3, 50, (5, 7))
    ids[:, 1] = ids[np.arange(5), [6, 3, 4, 6, 2]] = END  # a pair of sentences
    for inputs in ({"input_ids": ids}, {"input_ids": ids[:1, :4]}):
        with strictly():
            assert_close(call(model, inputs).logits, to_numpy(source(**as_tensors(inputs)).logits))
    ids[0, 1] = 7
    with pytest.raises(FROM_THE_DEVICE, match="own code refuses this input"):
        jax.block_until_ready(call(model, {"input_ids": ids}))
