"""Models of diffusers, in and out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from going_home import assert_same, change, perturbed, save_without_torch, with_adapters
from parity import assert_close, normal, to_numpy
from written import write

import converters
from converters import ConversionError

diffusers = pytest.importorskip("diffusers")
torch = pytest.importorskip("torch")

SMALL = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 2, "sample_size": 8}
CONDITIONED = SMALL | {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "cross_attention_dim": 6}
UNET = CONDITIONED | {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "attention_head_dim": 2}
VAE = SMALL | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
HEADS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4}
TEXT = {"joint_attention_dim": 6, "pooled_projection_dim": 10}


@pytest.fixture(scope="module")
def pipeline_folder(tmp_path_factory):
    torch.manual_seed(0)
    unet, vae = perturbed(diffusers.UNet2DConditionModel(**UNET)), perturbed(diffusers.AutoencoderKL(**VAE))
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = diffusers.StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None, None, False)
    pipeline.save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    return folder


@pytest.fixture(scope="module")
def converted(pipeline_folder):
    return converters.from_pretrained(pipeline_folder, subfolder="unet")


@pytest.fixture
def model(converted):
    return nnx.clone(converted)


@pytest.fixture
def source(pipeline_folder):
    return diffusers.UNet2DConditionModel.from_pretrained(pipeline_folder, subfolder="unet")


@pytest.fixture
def inputs(rng):
    return normal(rng, 3, 4, 12, 6), np.array([5, 300, 900]), normal(rng, 3, 9, 6)


def test_a_part_of_a_pipeline_needs_no_example(model, source, inputs, pipeline_folder):
    assert_same(model, source, *inputs)
    assert_same(model, source, inputs[0], np.float32([0.5, 20.25, 700.75]), encoder_hidden_states=inputs[2])
    assert_close(model(inputs[0], 5, inputs[2]), model(inputs[0], np.full(3, 5), inputs[2]))
    assert_close(model(*inputs, return_dict=False), [model(*inputs).sample])
    with pytest.raises(ConversionError, match=r"is a pipeline. Pass one of \['unet', 'vae'\]"):
        converters.from_pretrained(pipeline_folder)


def test_a_unet_takes_the_batch_for_which_diffusers_changes_the_layout(model, source, rng):
    assert_same(model, source, normal(rng, 65, 4, 4, 6), rng.integers(1000, size=65), normal(rng, 65, 3, 6))


def test_a_trained_model_with_a_new_head_goes_home_without_torch(model, inputs, rng, tmp_path):
    converters.save_pretrained(model, tmp_path / "out", max_shard_size=50_000)
    assert_same(model, diffusers.UNet2DConditionModel.from_pretrained(tmp_path / "out"), *inputs)
    model.conv_out = nnx.Conv(8, 5, (3, 3), padding=1, rngs=nnx.Rngs(0))
    change(model, rng)
    save_without_torch(model, tmp_path / "out")
    assert len(list((tmp_path / "out").iterdir())) == 2
    assert_same(model, diffusers.UNet2DConditionModel.from_pretrained(tmp_path / "out"), *inputs)


def test_a_model_and_a_pipeline_load_the_adapters(model, source, inputs, rng, pipeline_folder, tmp_path):
    pytest.importorskip("peft")
    with_adapters(model, rng, targets=["to_q", "to_out.0"])
    with_adapters(model, rng, targets=["conv1"], rank=3, alpha=1)
    converters.save_pretrained(model, tmp_path, adapter=True)
    source.load_lora_adapter(tmp_path, prefix="unet")
    assert_same(model, source, *inputs)
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(pipeline_folder, text_encoder=None, tokenizer=None)
    pipeline.load_lora_weights(tmp_path)
    assert_same(model, pipeline.unet, *inputs)

    model.conv_in.kernel[...] += 1
    with pytest.raises(ConversionError, match=r"`conv_in.*differ from the checkpoint"):
        converters.save_pretrained(model, tmp_path, adapter=True)


def test_an_autoencoder_encodes_and_decodes(pipeline_folder, rng, tmp_path):
    model = converters.from_pretrained(pipeline_folder / "vae")
    change(model, rng)
    converters.save_pretrained(model, tmp_path / "out")
    source, images = diffusers.AutoencoderKL.from_pretrained(tmp_path / "out"), normal(rng, 1, 3, 12, 10)
    expected, key = source.encode(torch.tensor(images)).latent_dist, jax.random.key(0)
    for each in (model, write(model, tmp_path / "written")[0]):
        with jax.numpy_rank_promotion("allow"):
            latents = nnx.jit(lambda vae: vae.encode(images).latent_dist)(each)
            assert_same(each, source, normal(rng, 3, 4, 5, 7), method="decode")
        ours, theirs = ([x.mode(), x.std, x.var, x.logvar, x.kl()] for x in (latents, expected))
        assert_close(ours, list(map(to_numpy, theirs)), 1e-4)
        assert_close((latents.sample(key) - latents.mean) / latents.std, jax.random.normal(key, (1, 4, 6, 5)), 1e-4)
    (images,) = model.decode(latents.mean * model.config.scaling_factor, return_dict=False)
    assert_close(images, to_numpy(source.decode(expected.mean * source.config.scaling_factor).sample), 1e-4)
    assert set(map(len, jax.tree.leaves(model.encode(jnp.ones((3, 3, 4, 4)))))) == {3}


OTHERS = {
    "UNet2DModel": SMALL | {
        "down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2, "num_class_embeds": 3,
    },
    "UNet2DConditionModel": UNET | {
        "addition_embed_type": "text_time", "addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 29,
    },
    "ControlNetModel": {key: value for key, value in CONDITIONED.items() if key != "sample_size"} | {
        "conditioning_embedding_out_channels": (4, 6), "attention_head_dim": 2,
    },
    "DiTTransformer2DModel": HEADS | {"sample_size": 8, "num_embeds_ada_norm": 5},
    "PixArtTransformer2DModel": HEADS | {"sample_size": 8, "caption_channels": 6, "cross_attention_dim": 16},
    "SD3Transformer2DModel": HEADS | TEXT | {"sample_size": 8, "caption_projection_dim": 16, "pos_embed_max_size": 8},
    "FluxTransformer2DModel": HEADS | TEXT | {
        "num_single_layers": 1, "axes_dims_rope": (2, 2, 4), "guidance_embeds": True,
    },
    "WanTransformer3DModel": HEADS | {"text_dim": 6, "freq_dim": 4, "ffn_dim": 8, "rope_max_seq_len": 32},
    "VQModel": VAE,
}  # fmt: skip


@pytest.mark.parametrize("name", OTHERS)
def test_the_config_tells_the_inputs(name):
    from converters.frontends.libraries import example_inputs

    source = getattr(diffusers, name)(**OTHERS[name])
    assert source(**example_inputs("diffusers", source))


def test_a_live_transformer_goes_home_with_its_adapters(rng, tmp_path):
    pytest.importorskip("peft")
    source = perturbed(diffusers.SD3Transformer2DModel(**OTHERS["SD3Transformer2DModel"]))
    model = with_adapters(converters.load_model(source), rng)
    inputs = normal(rng, 3, 4, 8, 8), normal(rng, 3, 5, 6), normal(rng, 3, 10), np.float32([1.5, 40, 800])
    converters.save_pretrained(model, tmp_path / "merged")
    assert_same(model, diffusers.SD3Transformer2DModel.from_pretrained(tmp_path / "merged"), *inputs)
    converters.save_pretrained(model, tmp_path / "adapters", adapter=True)
    source.load_lora_adapter(tmp_path / "adapters")
    assert_same(model, source, *inputs)
    again = converters.load_model(source)  # PEFT's layers become ours
    assert_close(nnx.state(again, nnx.LoRAParam), nnx.state(model, nnx.LoRAParam))
