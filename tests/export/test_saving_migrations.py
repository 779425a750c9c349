"""What earlier releases stored, opened today. `scripts/make_earlier_fixtures.py` says what each archive holds."""

import json
import tarfile

import earlier
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from parity import DATA, assert_close
from stored import contents

import converters
from converters import (
    ConversionError,
    ConversionWarning,
    export_weights,
    load_model,
    load_weights,
    restore_checkpoint,
    save_model,
)
from converters.model.display.tree import attention_calls

ARCHIVES = sorted(f"{path.parent.name}/{path.name.split('.')[0]}" for path in (DATA / "saved").glob("*/*.tar.xz"))


class Stored:
    def __init__(self, name, folder):
        with tarfile.open(DATA / "saved" / f"{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        self.case, self.folder, self.expected = name.partition("/")[2], folder, dict(np.load(folder / "expected.npz"))
        self.framework = "paddle" if self.case == "paddle" else "torch"
        self.x = earlier.inputs_of(self.case)
        self.tolerance = 3e-2 if self.case == "half" else 1e-4

    def arrays(self, group):
        return {key.partition(".")[2]: array for key, array in self.expected.items() if key.startswith(f"{group}.")}

    def open(self, name="model"):
        return load_model(self.folder / name)

    def source(self):
        pytest.importorskip("transformers" if self.case in earlier.PRETRAINED else self.framework)
        return earlier.source_of(self.case)

    def trained_source(self):
        import torch

        source = self.source()
        source.load_state_dict({name: torch.tensor(array) for name, array in self.arrays("weights").items()})
        return source


@pytest.fixture
def stored(request, tmp_path):
    return Stored(request.param, tmp_path / "stored")


def for_archives(*cases, slow=()):
    """By default all of them. `slow` names those that the usual tests leave out, or is True for all."""
    chosen = {name: case for name in ARCHIVES if (case := name.partition("/")[2]) in cases or not cases}
    marks = {name: [pytest.mark.slow] * (slow is True or case in slow) for name, case in chosen.items()}
    return pytest.mark.parametrize("stored", [pytest.param(name, marks=marks[name]) for name in chosen], indirect=True)


output_of = nnx.jit(earlier.output_of)


def assert_weights(model, stored, expected, tolerance=1e-5):
    actual = earlier.arrays_of(export_weights(model, stored.framework))
    assert actual.keys() == expected.keys()
    for part in (np.real, np.imag):
        assert_close(jax.tree.map(part, actual), jax.tree.map(part, expected), tolerance)


@for_archives()
def test_a_folder_computes_exports_and_saves_again(stored, tmp_path):
    model = stored.open()
    assert_close(output_of(model, stored.x).astype("float32"), stored.expected["output"], stored.tolerance)
    assert_weights(model, stored, stored.arrays("weights"), 1e-6)
    save_model(model, tmp_path / "again")
    assert contents(load_model(tmp_path / "again")) == contents(model) == contents(stored.open())


@for_archives("attention", "bert")
def test_an_int8_folder_computes_the_same(stored):
    assert_close(output_of(stored.open("int8"), stored.x), stored.expected["int8"])


@for_archives("attention", "traced", "unpacked", "bert", "opt", "gpt2", "complex", "functional")
def test_a_folder_takes_weights_by_the_source_s_names(stored):
    model = stored.open()
    load_weights(model, stored.arrays("next"), framework="torch")
    assert_weights(model, stored, stored.arrays("next"), 0)


@for_archives("attention", "unpacked", "bert")
def test_attention_has_its_source_s_layers_again(stored):
    model = stored.open()
    paths = {".".join(path[:-1]) for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    assert paths <= {name.rpartition(".")[0] for name in stored.arrays("weights")}
    assert ": a MultiHeadAttention" not in "".join(attention_calls(model))


@for_archives("noisy", "bert")
def test_what_borrowed_a_stream_has_its_own(stored):
    model = stored.open()
    model.train()
    step = nnx.jit(nnx.remat(earlier.output_of))  # a counter on the host cannot run under `remat`
    twin = nnx.clone(model)
    first, second = step(model, stored.x), step(model, stored.x)
    assert not np.allclose(first, second)
    np.testing.assert_array_equal(step(twin, stored.x), first)


@for_archives("complex")
def test_a_complex_weight_descends_as_in_pytorch(stored, torch):
    model, source = stored.open(), stored.trained_source()
    earlier.train_step(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), stored.x)
    y = source(torch.tensor(stored.x))
    ((y - torch.arange(y.numel()).sin().reshape(y.shape)) ** 2).mean().backward()
    torch.optim.SGD(source.parameters(), 0.1).step()
    assert_weights(model, stored, {name: x.numpy() for name, x in source.state_dict().items()})


@for_archives("attention")
def test_a_submodule_takes_the_source_s_keywords(stored):
    modulate, (x, a, b) = stored.open().modulate, stored.x
    expected = np.tanh(b) * jax.nn.sigmoid(a) + 2 * x
    assert_close(modulate(pair=(a, b), x=x), expected)
    assert_close(modulate(x, (a, b), gain=2.0), expected)
    with pytest.raises(TypeError, match="gain"):
        modulate(x, pair=(a, b), gain=3.0)


@for_archives("shared")
@pytest.mark.filterwarnings("ignore::converters.ConversionWarning")  # `jit` cannot check that the two are equal
def test_a_submodule_that_got_one_tensor_twice_takes_only_that(stored):
    gate, x = stored.open().gate, stored.x
    assert_close(jax.jit(lambda x: gate(x=x, gate=x))(x), x * jax.nn.sigmoid(x))
    with pytest.raises(ValueError, match="Pass the same array"):
        gate(x=x, gate=x + 1)


@for_archives("gpt2", "gpt2_adapters", "llama", "opt")
@pytest.mark.filterwarnings("error")  # as for generating without the cache
def test_a_folder_generates(stored):
    tokens = converters.generate(stored.open(), stored.x, max_new_tokens=4)
    np.testing.assert_array_equal(tokens, stored.expected["tokens"])


@for_archives("attention", "bert", slow=True)
def test_a_folder_is_verified(stored, torch):
    model = stored.open()
    assert converters.verify(stored.trained_source(), torch.tensor(stored.x), model=model).ok


@for_archives("gpt2", "bert", "opt", slow=["gpt2", "opt"])
def test_a_folder_goes_back_to_transformers(stored, torch, tmp_path):
    source = stored.source()
    converters.save_pretrained(stored.open(), tmp_path / "out")
    logits = type(source).from_pretrained(tmp_path / "out")(torch.tensor(stored.x)).logits
    assert_close(logits.detach().numpy(), stored.expected["output"], 1e-4)


@for_archives("gpt2_adapters", "bert_adapters")
def test_only_the_adapters_of_a_folder_go_to_peft(stored, torch, tmp_path):
    peft = pytest.importorskip("peft")
    converters.save_pretrained(stored.open(), tmp_path / "out", adapter=True)
    assert not json.loads((tmp_path / "out" / "adapter_config.json").read_text())["modules_to_save"]
    logits = peft.PeftModel.from_pretrained(stored.source(), tmp_path / "out")(torch.tensor(stored.x)).logits
    assert_close(logits.detach().numpy(), stored.expected["output"], 1e-4)


@for_archives("bert", slow=True)
def test_new_adapters_cannot_go_alone_since_their_base_may_have_been_trained(stored, torch, tmp_path):
    model = stored.open()
    converters.add_lora(model, rank=2, targets="value", rngs=nnx.Rngs(0))
    model.bert.encoder.layer[0].attention.self.value.lora_b[...] += 0.5
    with pytest.raises(converters.ConversionError, match="does not tell whether its weights had been trained"):
        converters.save_pretrained(model, tmp_path / "out", adapter=True)


def start(stored, model=None):
    model = earlier.convert(stored.case, stored.source()) if model is None else model
    return model, earlier.optimizer_for(stored.case, model)


def assert_goes_on(stored, model, optimizer):
    """As the release that wrote the checkpoint did."""
    assert_weights(model, stored, stored.arrays("weights"), 1e-6)
    assert optimizer.step[...] == 2
    model.eval()
    earlier.train_step(model, optimizer, stored.x)
    assert_weights(model, stored, stored.arrays("next"), 4e-3 if stored.case == "half" else 1e-5)


@for_archives(*{*earlier.CASES} - {"complex"}, slow={*earlier.PRETRAINED, "attention", "traced", "paddle", "half"})
def test_a_checkpoint_resumes_in_a_new_conversion(stored):
    model, optimizer = start(stored)
    restore_checkpoint((model, optimizer), stored.folder / "checkpoint")
    assert_goes_on(stored, model, optimizer)


@for_archives("adapted", "functional", "paddle", "gpt2", slow=["adapted", "paddle", "gpt2"])
def test_a_checkpoint_resumes_in_the_folder_that_was_saved_with_it(stored):
    model, optimizer = start(stored, stored.open())
    restore_checkpoint((model, optimizer), stored.folder / "checkpoint")
    assert_goes_on(stored, model, optimizer)


@for_archives("functional", "half", "gpt2", slow=["half", "gpt2"])
def test_dropout_goes_on_with_the_same_masks(stored):
    model, optimizer = start(stored)
    restore_checkpoint((model, optimizer), stored.folder / "checkpoint")
    model.train()
    assert_close(nnx.jit(earlier.loss_of)(model, stored.x), stored.expected["training_loss"], stored.tolerance)


@pytest.mark.slow
@for_archives("complex")
def test_the_moments_of_a_complex_weight_lead_down_the_loss(stored):
    model, optimizer = start(stored)
    with pytest.warns(ConversionWarning, match="second moment"):
        restore_checkpoint((model, optimizer), stored.folder / "checkpoint")
    assert_weights(model, stored, stored.arrays("weights"), 0)
    gradients, moments = nnx.grad(earlier.loss_of)(model, stored.x), optimizer.opt_state[0]
    for gradient, mean, square in zip(*map(jax.tree.leaves, (gradients, moments.mu, moments.nu)), strict=True):
        # After two small steps, these are the moments of a gradient that has hardly changed.
        assert np.linalg.norm(mean / (1 - 0.9**2) - gradient) < 0.25 * np.linalg.norm(gradient)
        assert np.isclose(square.sum() / (1 - 0.999**2), (gradient**2).sum(), rtol=0.4)


@for_archives("attention")
def test_what_has_no_place_is_named_and_nothing_changes(stored):
    model, _ = start(stored)
    model.first.proj = nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(0))
    model.second.packed.kernel = nnx.Param(np.ones((8, 27), np.float32))
    model.extra = nnx.Param(np.ones(2, np.float32))
    target = model, earlier.optimizer_for(stored.case, model)
    before = contents(target)
    names = r"(?s)missing.*0\.extra.*without a place.*0\.first\.attention\.out_proj\.bias.*misshapen.*packed\.kernel"
    with pytest.raises(ConversionError, match=names):
        restore_checkpoint(target, stored.folder / "checkpoint")
    assert contents(target) == before
    with pytest.warns(ConversionWarning, match=names):
        restore_checkpoint(target, stored.folder / "checkpoint", strict=False)
    assert_close(model.first.qkv.kernel[...], stored.arrays("weights")["first.qkv.weight"].T, 0)
    with pytest.raises(ConversionError, match="no Orbax checkpoint"):
        restore_checkpoint(target, stored.folder)


@for_archives("attention", slow=True)
def test_the_state_of_a_model_alone_is_restored_into_its_shards(stored, tmp_path, torch):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "alone", checkpointer.restore(stored.folder / "checkpoint")["0"])
    mesh = jax.sharding.Mesh(jax.devices()[:2], "devices")
    model = load_model(stored.source(), torch.tensor(stored.x), sharding=mesh)
    shardings = jax.tree.map(lambda array: array.sharding, nnx.state(model))
    restore_checkpoint(model, tmp_path / "alone")
    assert_weights(model, stored, stored.arrays("weights"), 0)
    assert jax.tree.map(lambda array: array.sharding, nnx.state(model)) == shardings
