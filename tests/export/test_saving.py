"""`save_model`, and `load_model` of its folders."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import every_layer
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import stored
from flax import nnx
from parity import DATA, assert_close
from stored import contents

import fusedops
from converters import ConversionError, export_weights, load_model, quantize, save_model
from converters.saving import constructors
from converters.saving.migrations import version_2
from converters.saving.storable import MODULES

FIXTURES = sorted((DATA / "saved").iterdir())


@pytest.fixture
def model():
    return load_model(stored.read("traced")[0])


@nnx.jit
def train_step(model, optimizer, inputs):
    def loss(model):
        return sum((y**2).mean() for y in jax.tree.leaves(model(*inputs)) if jnp.issubdtype(y.dtype, jnp.floating))

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def losses(model, inputs, optimizer=None, steps=2):
    optimizer = optimizer or nnx.Optimizer(model, optax.sgd(1e-2), wrt=nnx.Param)
    model.train()
    return [float(train_step(model, optimizer, inputs)) for _ in range(steps)]


@pytest.mark.parametrize("kind", stored.MODELS)
def test_everything_comes_back(tmp_path, rng, kind):
    model = stored.perturb(load_model(stored.read(kind)[0], dtype=jnp.bfloat16, precision=jax.lax.Precision.HIGH), rng)
    save_model(model, tmp_path / "é [1]")
    again = load_model(tmp_path / "é [1]")
    assert contents(again) == contents(model)
    framework = "torch" if kind in ("traced", "exported") else "paddle"
    assert_close(export_weights(again, framework), export_weights(model, framework), 0)


@pytest.mark.slow
def test_a_new_process_goes_on_training(tmp_path):
    """Without the source's frameworks. The two runs compile the same programs, so they agree to the last bit."""
    models = {kind: load_model(stored.read(kind)[0]) for kind in ("traced", "packed")}
    models["exported"] = quantize(load_model((case := stored.read("exported"))[0]), [case[1]])
    for kind, model in models.items():
        save_model(model, tmp_path / kind)
    code = f"""
import sys
sys.modules.update(torch=None, paddle=None)
import conftest, jax, stored, test_saving as here
jax.config.update("jax_disable_most_optimizations", {jax.config.values["jax_disable_most_optimizations"]})
print([here.losses(here.load_model(f"{{sys.argv[1]}}/{{kind}}"), stored.read(kind)[1]) for kind in {list(models)}])
"""
    folders = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    child = subprocess.run(
        [sys.executable, "-c", code, tmp_path],
        env=os.environ | {"PYTHONPATH": folders},
        stdout=subprocess.PIPE,
        check=True,
    )
    expected = [losses(model, stored.read(kind)[1]) for kind, model in models.items()]
    assert json.loads(child.stdout) == expected
    assert all(second < first for first, second in expected)


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_what_earlier_versions_saved_still_opens(folder):
    """`io.npz` has PyTorch's state dict, and its outputs for two calls. See `scripts/make_saved_fixture.py`."""
    model, io = load_model(folder), np.load(folder / "io.npz")
    assert_close(export_weights(model, "torch"), {name[6:]: io[name] for name in io if name.startswith("state.")}, 0)
    for call in range(2):
        assert_close(nnx.jit(lambda model: model(io["ids"]))(model), io[f"out.{call}"])
    assert model.head.weight is model.embed.embedding


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
@pytest.mark.parametrize("kind", stored.SAVED)
def test_every_kind_that_earlier_versions_saved_gives_its_source_s_output(folder, kind):
    source, inputs = stored.read(kind)
    output = nnx.jit(lambda model, inputs: model(*inputs))(load_model(folder / Path(kind).name), inputs)
    first = output[0] if isinstance(output, tuple | list) else output
    actual = first.to_lod()[0] if isinstance(first, fusedops.Ragged) else first
    expected = np.load(source.with_name("io.npz"))["out.0"]
    assert_close(actual, expected)


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_an_int8_model_gives_what_it_gave_before_it_was_saved(folder):
    _, inputs = stored.read(stored.SAVED[-1])
    output = nnx.jit(lambda model: model(*inputs))(load_model(folder / "int8"))
    assert_close(output, np.load(folder / "int8" / "io.npz")["output"])


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_every_layer_that_earlier_versions_saved_keeps_its_options(folder):
    model, io = load_model(folder / "every-layer"), np.load(folder / "every-layer" / "io.npz")
    for name in {key.partition(".")[0] for key in io} - {"exported"}:
        outputs = every_layer.run(name, model[name])
        expected = [io[key] for key in io if key.startswith(f"{name}.")]
        assert_close({name: outputs}, expected)
        assert [y.dtype for y in outputs] == [y.dtype for y in expected]
    assert_close(export_weights(model.loaded, "torch"), {key[9:]: io[key] for key in io if key.startswith("exported.")})

    # What does not show in those outputs.
    dropout = model.sequential.layers[0]
    assert (dropout.rate, dropout.broadcast_dims, dropout.rng_collection) == (0.4, (1,), "noise")
    assert model.embed.padding_idx == 2
    assert model.encoder.embedding is model.second_encoder.embedding
    for layer in (model.attention, model.lstm, model.gru, model.simple):
        assert (layer.dropout_rate, layer.implementation) == (0.25, "reference")


def test_the_newest_fixture_has_every_class():
    model = load_model(FIXTURES[-1] / "every-layer")
    assert {type(node) for _, node in nnx.iter_graph(model)} >= set(MODULES.values())


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_no_name_that_earlier_versions_saved_is_gone(folder):
    now, then = stored.vocabulary(), json.loads((folder / "vocabulary.json").read_text())
    if folder.name == "version-1":  # it listed attributes, where later ones list arguments
        then |= dict.fromkeys(MODULES.keys() & then.keys(), "")
    if folder.name in ("version-1", "version-2"):  # `version_2.py` takes these out
        retired = *version_2.RETIRED_RECORDS, "fusedops.write_cache"
        now |= {name: then.get(name, "") for name in retired} | {"Model": f"{now['Model']} moved"}
    assert [name for name in then if name not in now or not {*then[name].split()} <= {*now[name].split()}] == []


def test_a_new_head_ties_modes_and_random_streams_survive(tmp_path, model):
    rngs, shared = nnx.Rngs(3), nnx.Linear(5, 5, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(1))
    model.fc = nnx.Sequential(
        model.fc, nnx.gelu, nnx.Dropout(0.5, rngs=rngs), shared, nnx.BatchNorm(5, rngs=rngs), shared
    )
    model.train()
    save_model(model, tmp_path)
    again = load_model(tmp_path)
    assert again.fc.layers[3] is again.fc.layers[5]
    assert again.fc.layers[2].deterministic
    again.train()
    assert contents(again) == contents(model)
    assert contents(load_model(tmp_path, rngs=nnx.Rngs(9)))[2] != contents(model)[2]


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_every_listed_type_can_be_stored(tmp_path, folder):
    model = load_model(folder / "every-layer")
    save_model(model, tmp_path)
    assert contents(load_model(tmp_path)) == contents(model)
    # The constructors' arguments hold all of each layer's options.
    modules = [entry for entry in json.loads((tmp_path / "model.json").read_text())["objects"] if "module" in entry]
    assigned = {name for entry in modules[:-1] for name in entry["assigned"]}
    assert assigned <= {"base_module"}  # the child that an `nnx.LoRA` wraps


def test_the_docs_list_every_type():
    page = (DATA.parents[1] / "docs/saving.md").read_text("utf-8")
    inner = {"nnx.RngStream", "CellParams", "PaddedConv", "Identity", "FluidGRU", "FluidLSTM"}
    inner |= {"ConvTranspose", "LayerNorm", "RMSNorm", "Dropout"}  # our subclasses of Flax's
    inner |= {name for name in MODULES if name.startswith(("Adapted", "LowRank"))}
    assert not [name for name in MODULES.keys() - inner if f"`{name}`" not in page]


class Custom(nnx.Module):
    pass


@pytest.mark.parametrize(("head", "named"), [(Custom(), "Custom"), (nnx.Sequential(lambda x: x), "function <lambda>")])
def test_other_modules_are_refused_before_writing(tmp_path, model, head, named):
    model.fc = head
    with pytest.raises(ConversionError, match=rf"`model\.fc.*` is a {named}, .*Orbax"):
        save_model(model, tmp_path / "new")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 3', '"version": 4', "format version 4.*upgrade"),
        ('"version": 3', '"version": 1', "unknown key 'sha256'"),
        ('"weights": "weights', '"weights": "../weights', "not in its folder"),
        ('"nnx.Linear"', '"os.system"', "damaged.*os.system"),
        ('"epsilon"', '"eps"', "unknown key 'eps'"),
        ('"epsilon": 1e-05, ', "", "has no 'epsilon'"),
        ('"epsilon": 1e-05', '"epsilon": 1e-03', "checksum"),
        ('"kernel": {', '"weight": {', "unknown member 'weight'"),
        ('"out_features": 5', '"out_features": 6', r"needs a '\w+' of shape"),
        ('"shape": [5]', '"shape": [6]', r"should have the shape \[6\]"),
        ('"num_layers": 1', '"num_layers": 1000000000', "more layers"),
        ('"assigned": {}', '"assigned": {"__class__": 1}', "would overwrite '__class__'"),
    ],
)
def test_a_changed_file_is_refused(tmp_path, model, old, new, cause):
    save_model(model, tmp_path)
    text = (tmp_path / "model.json").read_text()
    assert old in text
    (tmp_path / "model.json").write_text(text.replace(old, new))
    with pytest.raises(ConversionError, match=cause):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        ('"module": ["fc", "dot_general", "__globals__"], "method": "forward"', "has been removed or replaced"),
        ('"module": ["fc"], "method": "__setattr__"', "does not offer"),
    ],
)
def test_a_graph_reaches_only_layers(tmp_path, new, cause):
    shutil.copytree(FIXTURES[0] / "exported", tmp_path, dirs_exist_ok=True)  # format 1 has no checksum to mend
    text = (tmp_path / "model.json").read_text()
    (tmp_path / "model.json").write_text(text.replace('"module": ["fc"], "method": "forward"', new))
    with pytest.raises(ConversionError, match=cause):
        jax.eval_shape(lambda: load_model(tmp_path)(*stored.read("exported")[1]))


def test_damaged_weights_never_load(tmp_path, model, rng):
    save_model(model, tmp_path)
    (path,) = tmp_path.glob("*.safetensors")
    sound = path.read_bytes()
    for place in rng.integers(len(sound), size=30):
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 1 << rng.integers(8)]) + sound[place + 1 :])
        with pytest.raises(ConversionError, match=path.name):
            load_model(tmp_path)


def test_a_manifest_that_an_editor_has_reformatted_loads(tmp_path, model):
    save_model(model, tmp_path)
    manifest = tmp_path / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    assert contents(load_model(tmp_path)) == contents(model)


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_an_attribute_that_flax_renames_keeps_its_value(monkeypatch, folder):
    real_init = nnx.RMSNorm.__init__

    def init(self, *args, **kwargs):
        real_init(self, *args, **kwargs)
        self.eps = vars(self).pop("epsilon")

    monkeypatch.setattr(nnx.RMSNorm, "__init__", init)
    monkeypatch.setattr(constructors, "_abstract", constructors._abstract.__wrapped__)  # without its cache
    assert load_model(folder / "every-layer").rms_norm.eps == 0.3


def test_training_resumes_from_orbax(tmp_path, rng):
    checkpointer = pytest.importorskip("orbax.checkpoint").StandardCheckpointer()
    path, inputs = stored.read("traced")
    adam = optax.adam(1e-2)

    def start():
        return (model := load_model(path)), nnx.Optimizer(model, adam, wrt=nnx.Param)

    (model, optimizer), resumed = start(), start()
    losses(model, inputs, optimizer)
    checkpointer.save(tmp_path / "step", nnx.state((model, optimizer)))
    checkpointer.wait_until_finished()
    nnx.update(resumed, checkpointer.restore(tmp_path / "step", nnx.state(resumed)))
    assert losses(resumed[0], inputs, resumed[1]) == losses(model, inputs, optimizer)
