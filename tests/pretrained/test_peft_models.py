"""Adapters that PEFT has made become ours, train as they do there, and go home."""

import copy

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from going_home import change
from parity import assert_close, normal, to_numpy
from tiny_models import BY_KIND, VOCABULARY, inputs_for, tiny_model

from converters import (
    add_lora,
    export_weights,
    from_pretrained,
    load_model,
    resize_token_embeddings,
    save_model,
    save_pretrained,
    trainable,
)

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
slow = pytest.mark.slow


def with_adapters(base, **options):
    source = peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=5, **options))
    with torch.no_grad():
        for weight in source.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight) * 0.1)
    return source.eval()


def call(source, inputs):
    return source(**{name: torch.tensor(x) for name, x in inputs.items()})


def step_both(source, their_loss, model, our_loss):
    their_loss.backward()
    torch.optim.SGD([weight for weight in source.parameters() if weight.requires_grad], lr=0.1).step()
    loss, gradients = nnx.jit(nnx.value_and_grad(our_loss, argnums=nnx.DiffState(0, trainable)))(model)
    nnx.Optimizer(model, optax.sgd(0.1), wrt=trainable).update(model, gradients)
    assert_close(loss, to_numpy(their_loss))
    assert sum(x.size for x in jax.tree.leaves(gradients)) == source.get_nb_trainable_parameters()[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"use_dora": True, "target_modules": ["c_attn", "wte"], "modules_to_save": ["ln_f", "c_fc"]}),
        pytest.param("falcon", {"use_dora": True, "target_modules": "all-linear"}, marks=slow),
        pytest.param("resnet", {"use_dora": True, "target_modules": ["convolution"]}, marks=slow),
        pytest.param("gemma", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}, marks=slow),
        pytest.param("qwen3_moe", {"target_modules": "all-linear"}, marks=slow),
        pytest.param("bert", {"bias": "lora_only", "task_type": "SEQ_CLS", "use_rslora": True}, marks=slow),
    ],
)
def test_a_peft_model_trains_here_and_goes_home(tmp_path, rng, kind, options):
    torch.manual_seed(0)
    base = tiny_model(kind)
    inputs = inputs_for(base, BY_KIND[kind].task, rng)
    base.save_pretrained(tmp_path / "base")
    source = with_adapters(type(base).from_pretrained(tmp_path / "base"), **options)
    save_model(load_model(source), tmp_path / "saved")
    model = load_model(tmp_path / "saved")
    with source.disable_adapter():
        without = to_numpy(call(source, inputs).logits)
    assert_close(nnx.jit(lambda model: nnx.view(model, use_adapters=False)(**inputs).logits)(model), without)

    step_both(source, call(source, inputs).loss, model, lambda model: model(**inputs).loss)
    save_pretrained(model, tmp_path / "adapter", adapter=True)
    save_pretrained(model, tmp_path / "merged")
    expected = to_numpy(call(source, inputs).logits)
    assert_close(to_numpy(call(type(base).from_pretrained(tmp_path / "merged"), inputs).logits), expected)
    home = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).eval()
    assert home.get_nb_trainable_parameters()[0] == source.get_nb_trainable_parameters()[0]
    assert_close(to_numpy(call(home, inputs).logits), expected)


def test_a_peft_model_around_any_module(rng, tmp_path):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = torch.nn.MultiheadAttention(6, 2, batch_first=True)
            self.stack = torch.nn.Sequential(torch.nn.Linear(6, 7), torch.nn.Tanh(), torch.nn.Linear(7, 4))

        def forward(self, x):
            return self.stack(self.attention(x, x, x)[0])

    base = Net()
    source = with_adapters(copy.deepcopy(base), target_modules=["attention", "stack.0"], modules_to_save=["stack.2"])
    x = normal(rng, 3, 5, 6)
    model = load_model(source, torch.tensor(x))
    assert_close(model(x), to_numpy(source(torch.tensor(x))))
    assert sum(x.size for x in jax.tree.leaves(nnx.state(model, trainable))) == source.get_nb_trainable_parameters()[0]
    save_pretrained(model, tmp_path, adapter=True)
    assert_close(model(x), to_numpy(peft.PeftModel.from_pretrained(base, tmp_path).eval()(torch.tensor(x))))
    merged = {name: to_numpy(weight) for name, weight in source.merge_and_unload().state_dict().items()}
    assert_close(export_weights(model, "torch"), merged)


def test_dora_drops_its_input_as_peft_does(rng, monkeypatch):
    source = with_adapters(
        torch.nn.Sequential(torch.nn.Linear(6, 4)), target_modules=["0"], use_dora=True, lora_dropout=0.5
    )
    x, mask = normal(rng, 5, 6), 2 * rng.integers(0, 2, (5, 6)).astype(np.float32)
    model = load_model(source, torch.tensor(x))
    monkeypatch.setattr(type(model[0].lora_dropout), "__call__", lambda _, x: x * mask)
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, x: x * torch.tensor(mask))
    assert_close(model(x), to_numpy(source.train()(torch.tensor(x))))


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_added_tokens_come_and_go_with_the_adapters(tmp_path, rng, options):
    def larger_base():
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        base.resize_token_embeddings(VOCABULARY + 4, mean_resizing=False)
        return base

    tiny_model("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    source = with_adapters(larger_base(), task_type="CAUSAL_LM", **options)
    source.save_pretrained(tmp_path / "theirs")
    model = from_pretrained(tmp_path / "theirs")
    ids = rng.integers(VOCABULARY - 4, VOCABULARY + 4, (2, 7))
    inputs = {"input_ids": ids, "labels": ids}
    step_both(source, call(source, inputs).loss, model, lambda model: model(**inputs).loss)

    save_pretrained(model, tmp_path / "ours", adapter=True)
    home = peft.PeftModel.from_pretrained(larger_base(), tmp_path / "ours", is_trainable=True).eval()
    assert home.get_nb_trainable_parameters()[0] == source.get_nb_trainable_parameters()[0]
    assert_close(to_numpy(call(home, inputs).logits), to_numpy(call(source, inputs).logits))


@slow
def test_the_number_of_labels_comes_from_the_adapters_head(tmp_path, rng):
    tiny_model("distilbert", "", num_labels=2).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=5)
    source = with_adapters(base, task_type="SEQ_CLS", target_modules=["q_lin"])
    source.save_pretrained(tmp_path / "adapter")
    inputs = inputs_for(base, "SequenceClassification", rng)
    assert_close(from_pretrained(tmp_path / "adapter")(**inputs).loss, to_numpy(call(source, inputs).loss))


@slow
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "shared"]])
def test_an_encoder_decoder_with_added_tokens_goes_home(tmp_path, rng, targets):
    tiny_model("bart").save_pretrained(tmp_path / "base")
    model = from_pretrained(tmp_path / "base")
    resize_token_embeddings(model, VOCABULARY + 4)
    add_lora(model, rank=2, targets=targets, rngs=nnx.Rngs(0))
    change(model, rng, nnx.LoRAParam)
    save_pretrained(model, tmp_path / "adapter", adapter=True)

    base = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(VOCABULARY + 4)
    ids = rng.integers(VOCABULARY - 4, VOCABULARY + 4, (2, 7))
    inputs = {"input_ids": ids, "labels": ids}
    home = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").eval()
    assert_close(nnx.jit(lambda model: model(**inputs).logits)(model), to_numpy(call(home, inputs).logits))


@slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("bart", {"target_modules": ["shared", "q_proj"]}),  # after a resize, PEFT adapts only the idle one of three
    ],
)
def test_peft_adapts_a_tied_embedding(rng, kind, options):
    base = tiny_model(kind, tie_word_embeddings=True)
    base.resize_token_embeddings(VOCABULARY + 4)
    source, inputs = with_adapters(base, **options), inputs_for(base, BY_KIND[kind].task, rng)
    logits = nnx.jit(lambda model: model(**inputs).logits)(load_model(source))
    assert_close(logits, to_numpy(call(source, inputs).logits))
