"""Models of sentence-transformers, in and out."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from going_home import change, perturbed, save_without_torch, with_adapters
from parity import assert_close, normal, to_numpy
from written import write

import converters
from converters import ConversionError, ConversionWarning

library = pytest.importorskip("sentence_transformers")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

TEXTS = ["a b c d e", "f", "c a g"]


def embed(model, source, texts=TEXTS):
    inputs = source.tokenizer(texts, padding=True, return_tensors="np")
    return nnx.jit(lambda model, inputs: model(**inputs).sentence_embedding)(model, dict(inputs))


def assert_embeds_alike(model, folder):
    source = library.SentenceTransformer(str(folder), device="cpu")
    assert_close(embed(model, source), source.encode(TEXTS), 1e-4)
    return source


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    encoder, folder = tmp_path_factory.mktemp("encoder"), tmp_path_factory.mktemp("sentences")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
    transformers.BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(encoder)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=12, **sizes)).save_pretrained(encoder)
    steps = [
        modules.Transformer(str(encoder)),
        modules.Pooling(8, modules.Pooling.POOLING_MODES),
        modules.Dense(48, 10, use_residual=True),
        modules.Dropout(0.1),
        modules.LayerNorm(10),
        modules.Dense(10, 6, bias=False, activation_function=torch.nn.GELU()),
        modules.Normalize(),
    ]
    perturbed(library.SentenceTransformer(modules=steps, device="cpu")).save(str(folder), create_model_card=False)
    return folder


@pytest.fixture(scope="module")
def converted(folder):
    return converters.from_pretrained(folder)


@pytest.fixture
def model(converted):
    return nnx.clone(converted)


def test_it_has_the_embedding_beside_the_encoders_outputs(model, folder, rng, tmp_path):
    source, ids = assert_embeds_alike(model, folder), rng.integers(5, 12, (3, 7))
    encoder = transformers.AutoModel.from_pretrained(folder)
    outputs, expected = model(ids), encoder(torch.tensor(ids))
    assert converters.verify(encoder, ids, model=model).ok
    assert_close([outputs[0], outputs[1]], [to_numpy(expected.last_hidden_state), to_numpy(expected.pooler_output)])
    assert_close(outputs.sentence_embedding, model(ids, np.ones_like(ids)).sentence_embedding)
    with jax.numpy_rank_promotion("allow"):
        assert_close(embed(write(model, tmp_path)[0], source), source.encode(TEXTS), 1e-4)


def test_padding_may_be_on_either_side(model, folder, rng):
    tokens, mask = normal(rng, 3, 5, 8), np.array([[0, 0, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 1, 1, 0]])
    pooling = library.SentenceTransformer(str(folder), device="cpu")[1]
    expected = pooling({"token_embeddings": torch.tensor(tokens), "attention_mask": torch.tensor(mask)})
    assert_close(model.sentence_head.pooling_1(tokens, mask), to_numpy(expected["sentence_embedding"]))


def test_it_can_skip_its_padding(folder):
    assert_embeds_alike(converters.from_pretrained(folder, skip_padding=True), folder)


def test_a_trained_model_with_a_new_head_goes_home_without_torch(model, rng, tmp_path):
    converters.save_pretrained(model, tmp_path / "out")
    model.sentence_head.dense_5.linear = nnx.Linear(10, 3, rngs=nnx.Rngs(0))
    change(model, rng)
    save_without_torch(model, tmp_path / "out")
    assert assert_embeds_alike(model, tmp_path / "out").encode(TEXTS).shape == (3, 3)
    assert_embeds_alike(converters.from_pretrained(tmp_path / "out"), tmp_path / "out")


def test_a_shorter_encoder_and_adapters_go_home(model, rng, tmp_path):
    pytest.importorskip("peft")
    converters.save_pretrained(with_adapters(model, rng), tmp_path / "adapters", adapter=True)
    assert_embeds_alike(model, tmp_path / "adapters")
    assert_embeds_alike(converters.from_pretrained(tmp_path / "adapters"), tmp_path / "adapters")
    del model.encoder.layer[0]
    converters.save_pretrained(model, tmp_path / "shorter")
    assert_embeds_alike(model, tmp_path / "shorter")


def test_the_users_tokenizer_stays_and_another_pooling_is_refused(model, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text("mine")
    converters.save_pretrained(model, tmp_path)
    assert [path.read_text() for path in tmp_path.glob("tokenizer*")] == ["mine"]
    model.sentence_head.pooling_1 = lambda tokens, mask: tokens[:, 0]
    with pytest.raises(ConversionError, match=r"`sentence_head\.pooling_1`"):
        converters.save_pretrained(model, tmp_path)


@pytest.mark.parametrize("change", [{"type": "my_code.Pooling"}, {"path": "../1_Pooling"}])
def test_an_unknown_module_gets_a_warning(folder, tmp_path, change):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    steps = json.loads((folder / "modules.json").read_text())
    steps[1] |= change
    (tmp_path / "modules.json").write_text(json.dumps(steps))
    with pytest.warns(ConversionWarning, match="after its encoder are left out"):
        model = converters.from_pretrained(tmp_path)
    assert "sentence_embedding" not in model(np.array([[2, 5, 3]]))


@pytest.mark.download
def test_a_released_model_goes_home(rng, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = converters.from_pretrained(name)
    assert_embeds_alike(model, name)
    converters.save_pretrained(with_adapters(model, rng), tmp_path)
    assert assert_embeds_alike(model, tmp_path).max_seq_length == 256
