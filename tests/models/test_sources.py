"""Every kind of source gives PyTorch's outputs and gradients, at other sizes too, with its layers recovered."""

import numpy as np
import pytest
from capturing import FORMS, assert_learns_alike, assert_same, census, convert
from parity import normal, randomize

zoo = pytest.importorskip("zoo", exc_type=ModuleNotFoundError)


def padding(batch, length):
    return np.arange(length) >= np.linspace(length, 2, batch).astype(int)[:, None]


@pytest.mark.parametrize("form", [*FORMS, "decomposed"])
def test_convolutional_network(torch, rng, form):
    source = randomize(zoo.ConvNet(), rng).eval()
    model = convert(source, [normal(rng, 2, 3, 12, 9)], form)
    kinds = census(model)
    assert kinds["BatchNorm"] + kinds["StaticBatchNorm"] == kinds["Conv"] + kinds["PaddedConv"] - 1 == 2
    assert kinds["ConvTranspose"] == kinds["GroupNorm"] == kinds["Linear"] == 1
    assert_learns_alike(source, model, normal(rng, 5, 3, 12, 9))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_recurrent_network_with_tied_weights(torch, rng, form):
    source = randomize(zoo.Tagger(), rng).eval()
    model = convert(source, [rng.integers(11, size=(2, 5))], form)
    assert census(model).items() >= dict.fromkeys(["Embed", "LSTM", "GRU", "SimpleRNN", "LayerNorm"], 1).items()
    ids = rng.integers(11, size=(3, 5 if form == "exported" else 9))  # `torch.export` fixes a recurrent layer's length
    ids[:, -1] = 2
    assert_learns_alike(source, model, ids)


@pytest.mark.parametrize("form", ["traced", "scripted", "exported", "live"])
@pytest.mark.parametrize(
    "options",
    [
        {"kdim": 5, "vdim": 7, "batch_first": True},
        {"add_bias_kv": True, "add_zero_attn": True},
        {"need_weights": False},
    ],
    ids=str,
)
@pytest.mark.slow
def test_attention_finds_each_input(torch, rng, form, options):
    def inputs(batch, queries, keys):
        sizes = (queries, 12), (keys, options.get("kdim", 12)), (keys, options.get("vdim", 12))
        query, key, value = (
            normal(rng, batch, *size).swapaxes(0, int(not options.get("batch_first"))) for size in sizes
        )
        return value, padding(batch, keys), query, np.tri(keys, queries, -2, bool).T, key

    source = randomize(zoo.Attends(**options), rng).eval()
    model = convert(source, inputs(2, 4, 6), form)
    assert type(model.attention).__name__ == "MultiHeadAttention"
    assert_learns_alike(source, model, *inputs(3, 8, 5))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_transformer_encoder(torch, rng, form):
    source = randomize(zoo.Encoder(activation="gelu", norm_first=form == "live"), rng).eval()
    model = convert(source, [normal(rng, 2, 5, 8), padding(2, 5)], form)
    assert census(model)["MultiHeadAttention"] == 2
    assert_learns_alike(source, model, normal(rng, 3, 7, 8), padding(3, 7))


def test_nested_tensors_of_the_fast_path(torch, rng):
    source = randomize(zoo.Encoder(), rng).eval()
    model = convert(source, [normal(rng, 2, 5, 8), padding(2, 5)], "fast")
    assert census(model)["MultiHeadAttention"] == 2
    with torch.no_grad():
        assert_same(source, model, normal(rng, 3, 5, 8), padding(3, 5))


@pytest.mark.parametrize("form", ["frozen", "live"])
@pytest.mark.parametrize(
    "options",
    [{}, {"packed": True}, {"fused": True}, {"fused": True, "flaw": "scale"}]
    + [{"flaw": flaw} for flaw in ("scale", "axis", "interleaved heads", "joined wrongly")],
    ids=str,
)
@pytest.mark.slow
def test_hand_written_attention_becomes_a_layer_only_if_it_is_the_same_and_has_no_names(torch, rng, form, options):
    source = randomize(zoo.HandWritten(**options), rng).eval()
    model = convert(source, [normal(rng, 2, 5, 12), normal(rng, 2, 1, 1, 5)], form)
    assert census(model)["MultiHeadAttention"] == (form == "frozen" and "flaw" not in options)
    assert_learns_alike(source, model, normal(rng, 6, 7, 12), normal(rng, 6, 1, 1, 7))
