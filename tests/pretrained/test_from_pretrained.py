"""What a user does with a model of transformers: calling it, saving it, and sending it back."""

import functools
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from capturing import strictly
from flax import nnx
from parity import assert_close, to_numpy
from tiny_models import POSITIONS, VOCABULARY, WIDTH, inputs_for, text_batch, tiny_model
from typer.testing import CliRunner

from converters import ConversionError, from_pretrained, load_model, save_model, save_pretrained
from converters.cli import app

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives a source, its folder, and its conversion after a trip through `save_model`. Change none of them."""

    @functools.cache
    def convert(kind):
        torch.manual_seed(0)
        source, folder = tiny_model(kind), tmp_path_factory.mktemp(kind)
        source.save_pretrained(folder)
        save_model(from_pretrained(folder), saved := tmp_path_factory.mktemp("saved"))
        return source, folder, load_model(saved)

    return convert


def assert_same_outputs(source, model, inputs, tolerance=1e-5):
    expected = source(**{name: torch.tensor(x) for name, x in inputs.items()})
    tensors = {name: to_numpy(y) for name, y in expected.items() if isinstance(y, torch.Tensor)}
    outputs = nnx.jit(lambda model, inputs: model(**inputs))(model, inputs)
    assert list(outputs) == list(tensors)
    assert_close(dict(outputs), tensors, tolerance)
    return outputs


def without(inputs, names):
    return {name: x for name, x in inputs.items() if name not in names.split()}


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("bert", marks=slow)])
@pytest.mark.parametrize("omitted", ["attention_mask", "labels", "token_type_ids attention_mask labels"])
def test_optional_inputs(converted, rng, kind, omitted):
    source, _, model = converted(kind)
    inputs = inputs_for(source, "CausalLM" if kind == "gpt2" else "SequenceClassification", rng)
    outputs = assert_same_outputs(source, model, without(inputs, omitted))
    assert (outputs.loss is None) == ("labels" in omitted)
    assert outputs.hidden_states is None
    assert outputs[-1] is outputs.logits is outputs["logits"]


@slow
@pytest.mark.parametrize("omitted", ["decoder_input_ids decoder_attention_mask", "labels", "attention_mask"])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoder_shifts_its_labels(converted, rng, kind, omitted):
    source, _, model = converted(kind)
    inputs = inputs_for(source, "Seq2SeqLM", rng)
    inputs |= {f"decoder_{name}": x for name, x in text_batch(rng, inputs["labels"].shape).items()}
    assert_same_outputs(source, model, without(inputs, omitted))


def test_more_tokens_than_positions_are_refused(converted):
    source, _, model = converted("gpt2")
    assert_same_outputs(source, model, {"input_ids": np.arange(POSITIONS)[None] % VOCABULARY})
    with pytest.raises(ConversionError, match=f"{POSITIONS} positions, but `input_ids` has {POSITIONS + 1} tokens"):
        model(np.ones((1, POSITIONS + 1), np.int32))


@slow
def test_skipped_positions_do_not_count(converted):
    source, _, model = converted("roberta")
    assert_same_outputs(source, model, {"input_ids": np.full((1, POSITIONS - 2), 5)})
    with pytest.raises(ConversionError, match=f"{POSITIONS - 2} positions"):
        model(np.full((1, POSITIONS - 1), 5))


def test_keywords_that_change_nothing_pass_and_others_are_refused(converted, rng):
    model, batch = converted("gpt2")[2], text_batch(rng)
    idle = {"position_ids": None, "return_dict": True, "use_cache": False, "output_hidden_states": False}
    assert list(jax.eval_shape(lambda: model(**batch, **idle))) == ["logits"]
    with pytest.raises(TypeError, match=r"got `token_type_ids`.*`example_kwargs`"):
        model(**batch, token_type_ids=batch["attention_mask"])
    with pytest.raises(ConversionError, match="`input_ids` as a tensor of 2 axes"):
        model([[5, 8]])


@slow
def test_config_overrides_further_inputs_and_inner_outputs(converted, rng):
    source, folder, _ = converted("gpt2")
    batch = text_batch(rng)
    batch["position_ids"] = rng.integers(0, POSITIONS, batch["input_ids"].shape)
    expected = source(**{name: torch.tensor(x) for name, x in batch.items()}, output_hidden_states=True)
    hidden_states = list(map(to_numpy, expected.hidden_states))

    with strictly():
        model = from_pretrained(folder, example_kwargs=batch, output_hidden_states=True)
    assert_close(nnx.jit(lambda model: model(**batch))(model).hidden_states, hidden_states)
    model = from_pretrained(folder, example_kwargs=batch, outputs="transformer.ln_f")
    assert_close(nnx.jit(lambda model: model(**batch))(model), hidden_states[-1])


def test_a_submodule_takes_the_sources_names(converted, rng):
    source, _, model = converted("gpt2")
    x = rng.standard_normal((3, 5, WIDTH), np.float32)
    expected = source.transformer.h[0].mlp(hidden_states=torch.tensor(x))
    assert_close(nnx.jit(lambda mlp: mlp(hidden_states=x))(model.transformer.h[0].mlp), to_numpy(expected))


def test_tuned_weights_go_back_once_each_and_in_shards(converted, rng, tmp_path):
    source, _, model = converted("gpt2")
    model = nnx.clone(model)
    nnx.update(model, jax.tree.map(lambda weight: np.asarray(weight) * 1.25, nnx.state(model, nnx.Param)))
    (tmp_path / "tokenizer.json").write_text("{}")
    save_pretrained(model, tmp_path)
    save_pretrained(model, tmp_path, max_shard_size=8000)

    assert not (tmp_path / "model.safetensors").exists()
    assert (tmp_path / "tokenizer.json").exists()
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) > 2
    assert files.keys() == source.state_dict().keys() - {"lm_head.weight"}
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert back.lm_head.weight is back.transformer.wte.weight
    assert back.config.use_cache
    assert back.generation_config.eos_token_id == source.generation_config.eos_token_id
    torch.testing.assert_close(back.state_dict(), {name: x * 1.25 for name, x in source.state_dict().items()})


def test_a_replaced_output_layer_is_untied_and_another_size_is_refused(converted, rng, tmp_path):
    model = nnx.clone(converted("gpt2")[2])
    model.lm_head = nnx.Linear(WIDTH, VOCABULARY, use_bias=False, rngs=nnx.Rngs(0))
    save_pretrained(model, tmp_path)
    assert_same_outputs(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), model, text_batch(rng))

    model.lm_head = nnx.Linear(WIDTH, 7, use_bias=False, rngs=nnx.Rngs(0))
    with pytest.raises(ConversionError, match=r"`lm_head\.weight`, so the weights no longer fit the config"):
        save_pretrained(model, tmp_path)


@slow
def test_a_bfloat16_checkpoint_trains_in_float32(rng, tmp_path):
    tiny_model("gemma3_text").to(torch.bfloat16).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, param_dtype=jnp.float32)
    assert {weight.dtype.name for weight in jax.tree.leaves(nnx.state(model, nnx.Param))} == {"float32"}
    source = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_same_outputs(source, model, text_batch(rng))

    for dtype, expected in [(None, torch.bfloat16), (jnp.float32, torch.float32)]:
        save_pretrained(model, tmp_path, dtype=dtype)
        assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype == expected


@slow
def test_the_command_converts_with_another_head_and_its_result_needs_no_torch(converted, tmp_path):
    options = ["--auto-class", "AutoModelForTokenClassification", "--num-labels", "7"]
    result = CliRunner().invoke(app, ["convert", str(converted("gpt2")[1]), str(tmp_path / "saved"), *options])
    assert result.exit_code == 0, result.output
    script = """if True:
        import sys
        sys.modules.update(torch=None, transformers=None)
        import converters, jax, numpy
        model = converters.load_model("saved")
        assert jax.eval_shape(model, numpy.ones((2, 5), int)).logits.shape == (2, 5, 7)
        converters.save_pretrained(model, "back")
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "back").num_labels == 7


def test_a_repositorys_code_is_not_run(tmp_path):
    auto_map = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for auto_class in (None, "AutoModel"):
        with pytest.raises(ConversionError, match="trust_remote_code"):
            from_pretrained(tmp_path, auto_class=auto_class)
    assert not (tmp_path / "ran").exists()


def test_mistakes_are_named(converted, tmp_path):
    _, folder, model = converted("gpt2")
    for source in (folder, "distilbert/distilgpt2"):
        with pytest.raises(ConversionError, match=r"use `converters\.from_pretrained\("):
            load_model(source)
    with pytest.raises(ConversionError, match="AutoModelForCausalLM"):
        from_pretrained(folder, auto_class="AutoModelForCasualLM")
    with pytest.raises(ConversionError, match="num_lables"):
        from_pretrained(folder, num_lables=3)
    with pytest.raises(ConversionError, match="`param_dtype` must be a floating-point dtype"):
        from_pretrained(folder, param_dtype=jnp.int8)
    with pytest.raises(ConversionError, match="needs a whole model from `from_pretrained`"):
        save_pretrained(model.transformer, tmp_path)
