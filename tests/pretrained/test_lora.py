"""Adapters, against Hugging Face's PEFT."""

import copy
import functools
import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from parity import assert_close, to_numpy
from tiny_models import BY_KIND, inputs_for, tiny_model

from converters import (
    ConversionError,
    add_lora,
    export_weights,
    from_pretrained,
    load_model,
    load_weights,
    save_model,
    save_pretrained,
)

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
slow = pytest.mark.slow
TASKS = {kind: architecture.task for kind, architecture in BY_KIND.items()} | {"bert": ""}
FACTORS = nnx.DiffState(0, nnx.LoRAParam)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @functools.cache
    def convert(kind):
        folder, source = tmp_path_factory.mktemp(kind), tiny_model(kind, TASKS[kind])
        source.save_pretrained(folder)
        return source, from_pretrained(folder)

    return lambda kind: (copy.deepcopy(convert(kind)[0]), nnx.clone(convert(kind)[1]))


def randomize(model, rng, which=nnx.LoRAParam):
    state = nnx.state(model, which)
    nnx.update(model, jax.tree.map(lambda p: p + rng.uniform(-0.2, 0.2, p.shape).astype(p.dtype), state))


def call_source(source, inputs):
    return source(**{name: torch.tensor(x) for name, x in inputs.items()})


def call(model, inputs):
    return nnx.jit(lambda model: model(**inputs))(model)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("gpt2", None),
        pytest.param("llama", ["q_proj", r".*mlp\.(up|down)_proj", "embed_tokens"], marks=slow),
        pytest.param("mixtral", None, marks=slow),
        pytest.param("t5", None, marks=slow),
        pytest.param("resnet", "convolution", marks=slow),
    ],
)
def test_adapters_train_as_those_of_peft(converted, tmp_path, rng, kind, targets):
    source, model = converted(kind)
    inputs = inputs_for(source, TASKS[kind], rng)
    add_lora(model, rank=3, alpha=5, targets=targets, rngs=nnx.Rngs(0))
    randomize(model, rng)
    save_pretrained(model, tmp_path / "before", adapter=True)

    source = peft.PeftModel.from_pretrained(source, tmp_path / "before", is_trainable=True).eval()
    loss = call_source(source, inputs).loss
    loss.backward()
    torch.optim.SGD([weight for weight in source.parameters() if weight.requires_grad], lr=0.1).step()

    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.LoRAParam)
    ours, gradients = nnx.jit(nnx.value_and_grad(lambda model: model(**inputs).loss, argnums=FACTORS))(model)
    optimizer.update(model, gradients)
    assert_close(ours, to_numpy(loss))

    save_model(model, tmp_path / "saved")
    save_pretrained(load_model(tmp_path / "saved"), tmp_path / "after", adapter=True)
    wanted = peft.get_peft_model_state_dict(source, save_embedding_layers=False)
    written = peft.load_peft_weights(tmp_path / "after")
    assert written.keys() == wanted.keys()
    assert_close(*({name: to_numpy(x) for name, x in each.items()} for each in (written, wanted)))

    save_pretrained(model, tmp_path / "merged")
    merged = type(source.get_base_model()).from_pretrained(tmp_path / "merged").state_dict()
    wanted = source.merge_and_unload().state_dict()
    assert_close(*({name: to_numpy(x) for name, x in each.items()} for each in (merged, wanted)))


@pytest.mark.parametrize("kind", ["gpt2", *(pytest.param(kind, marks=slow) for kind in ("llama", "bert", "falcon"))])
def test_the_default_targets_are_those_of_all_linear(converted, tmp_path, kind):
    source, model = converted(kind)
    add_lora(model, rank=2, rngs=nnx.Rngs(0))
    save_pretrained(model, tmp_path, adapter=True)
    config = peft.LoraConfig(r=2, target_modules="all-linear", fan_in_fan_out=kind == "gpt2")
    adapted = peft.get_peft_model(source, config)
    assert peft.load_peft_weights(tmp_path).keys() == peft.get_peft_model_state_dict(adapted).keys()
    assert sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.LoRAParam))) == adapted.num_parameters(True)


@slow
def test_a_new_head_and_layers_trained_beside_the_adapters_are_saved_with_them(tmp_path, rng):
    tiny_model("distilbert", "").save_pretrained(tmp_path / "base")
    auto_class = transformers.AutoModelForSequenceClassification
    model = from_pretrained(tmp_path / "base", auto_class=auto_class, num_labels=4)
    add_lora(model, rank=2, targets=["q_lin", "pre_classifier"], rngs=nnx.Rngs(0))
    add_lora(model, rank=3, alpha=1, targets="ffn", rngs=nnx.Rngs(1))
    randomize(model, rng, nnx.Any(nnx.LoRAParam, nnx.PathContains("sa_layer_norm")))
    save_pretrained(model, tmp_path / "adapter", adapter=True)

    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert config["modules_to_save"] == ["classifier", "distilbert.transformer.layer.0.sa_layer_norm", "pre_classifier"]
    source = auto_class.from_pretrained(tmp_path / "base", num_labels=4)
    source = peft.PeftModel.from_pretrained(source, tmp_path / "adapter").eval()
    inputs = inputs_for(source.get_base_model(), "SequenceClassification", rng)
    assert_close(call(model, inputs).logits, to_numpy(call_source(source, inputs).logits))


@slow
def test_the_default_targets_of_a_mixture_are_those_of_all_linear(converted, tmp_path):
    source, model = converted("mixtral")
    add_lora(model, rank=2, dropout=0.1, rngs=nnx.Rngs(0))
    save_pretrained(model, tmp_path, adapter=True)
    adapted = peft.get_peft_model(copy.deepcopy(source), peft.LoraConfig(target_modules="all-linear"))
    assert peft.load_peft_weights(tmp_path).keys() == peft.get_peft_model_state_dict(adapted).keys()
    peft.PeftModel.from_pretrained(source, tmp_path)


@slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("kind", "target"),
    [("gpt2", "wte"), ("gemma", "embed_tokens"), ("bart", "lm_head")],
)
def test_a_tied_embedding_has_one_adapter(converted, tmp_path, rng, kind, target):
    source, model = converted(kind)
    inputs = inputs_for(source, TASKS[kind], rng)
    add_lora(model, rank=3, alpha=5, targets=target, rngs=nnx.Rngs(0))
    assert len(jax.tree.leaves(nnx.state(model, nnx.LoRAParam))) == 2
    randomize(model, rng)
    save_model(model, tmp_path / "saved")
    save_pretrained(load_model(tmp_path / "saved"), tmp_path / "adapter", adapter=True)
    save_pretrained(model, tmp_path / "merged")

    logits = call(model, inputs).logits
    merged = type(source).from_pretrained(tmp_path / "merged")
    assert merged.get_output_embeddings().weight is merged.get_input_embeddings().weight
    assert_close(logits, to_numpy(call_source(merged, inputs).logits))
    adapted = peft.PeftModel.from_pretrained(source, tmp_path / "adapter").eval()
    assert_close(logits, to_numpy(call_source(adapted, inputs).logits))
    assert_close(call(again := load_model(adapted), inputs).logits, logits)
    assert kind == "bart" or len(jax.tree.leaves(nnx.state(again, nnx.LoRAParam))) == 2


def test_a_view_without_adapters_is_the_base(converted, tmp_path, rng):
    source, model = converted("gpt2")
    inputs = inputs_for(source, TASKS["gpt2"], rng)
    add_lora(model, rank=2, dropout=0.5, targets=["c_attn", "wte"], rngs=nnx.Rngs(0))
    randomize(model, rng)
    base = nnx.view(model, use_adapters=False)
    assert {id(x) for x in jax.tree.leaves(nnx.state(base))} == {id(x) for x in jax.tree.leaves(nnx.state(model))}

    @nnx.jit
    def logits_of(*models):
        return [each(**inputs).logits for each in models]

    tuned, plain, back = logits_of(model, base, nnx.view(base, use_adapters=True))
    assert_close(plain, to_numpy(call_source(source, inputs).logits))
    assert_close(back, tuned)
    assert not np.allclose(tuned, plain, atol=1e-2)
    assert_close(export_weights(base, "torch"), {name: to_numpy(x) for name, x in source.state_dict().items()}, 0)
    assert load_weights(model, source.state_dict()).ok


def test_dropout_acts_on_the_input_of_the_adapter_alone(rng):
    layer, x = nnx.Linear(5, 5, rngs=nnx.Rngs(0)), np.ones((2000, 5), np.float32)
    plain = layer(x)
    add_lora(layer, rank=5, dropout=0.25, rngs=nnx.Rngs(0))
    layer.lora_a[...], layer.lora_b[...] = np.eye(5), np.eye(5)
    update = np.asarray(layer(x) - plain)
    assert_close(np.where(update > 0.5, 4 / 3, 0).astype(np.float32), update)
    assert 0.22 < np.mean(update < 0.5) < 0.28
    layer.eval()
    assert_close(layer(x), plain + x)


def test_what_peft_could_not_load_is_refused(converted, tmp_path, rng):
    _, model = converted("gpt2")
    with pytest.raises(ConversionError, match="no adapters"):
        save_pretrained(model, tmp_path, adapter=True)
    add_lora(model, rank=2, targets="c_attn", rngs=nnx.Rngs(0))
    save_pretrained(model, tmp_path, adapter=True)
    with pytest.raises(ConversionError, match="holds adapters"):
        save_pretrained(model, tmp_path)
    randomize(model, rng, nnx.Param)
    with pytest.raises(ConversionError, match="own weights have been trained too"):
        save_pretrained(model, tmp_path, adapter=True)
