"""`sharding=`: where the weights go, and that training, saving and exporting then give the results of one device."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
import stored
import two_processes
from capturing import convert
from flax import nnx
from jax.sharding import AxisType
from parity import assert_close, normal
from two_processes import train

from converters import (
    ConversionError,
    add_lora,
    export_onnx,
    export_weights,
    from_pretrained,
    generate,
    int8_scales,
    load_model,
    quantize,
    read_checkpoint,
    save_model,
    save_pretrained,
)

AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]


def make_mesh(axis_type=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes), devices=jax.devices("cpu"))


def specs(model):
    flat = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return {".".join(path): (weight.shape, weight[...].sharding.spec) for path, weight in flat}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    torch = pytest.importorskip("torch")
    layers = torch.nn.Embedding(9, 6), torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 3)
    path = tmp_path_factory.mktemp("source") / "model.pt"
    torch.jit.trace(torch.nn.Sequential(*layers).eval(), torch.tensor([1, 2])).save(path)
    return path


def test_a_mesh_splits_every_matrix(source):
    mesh = make_mesh(data=2, model=2)
    model = load_model(source, sharding=mesh)
    split = {path: spec for path, (_, spec) in specs(model).items() if any(spec)}
    assert split == {
        "0.embedding": jax.P(None, "data"),
        "1.kernel": jax.P("model", "data"),
        "3.kernel": jax.P(("data", "model"), None),
    }
    assert {x.sharding.mesh for x in jax.tree.leaves(nnx.state(model))} == {mesh}
    assert stored.contents(model) == stored.contents(load_model(source))


def test_one_spec_applies_where_it_fits(source):
    with jax.set_mesh(make_mesh(model=4)):
        model = load_model(source, sharding=jax.P(None, "model"))
    assert [path for path, (_, spec) in specs(model).items() if any(spec)] == ["1.kernel"]


def test_a_function_chooses_for_each_weight(source, tmp_path):
    mesh, asked = make_mesh(model=2), {}

    def choose(path, weight):
        asked[path] = weight.shape, weight.dtype
        return jax.NamedSharding(mesh, jax.P("model")) if path == "1.bias" else None

    save_model(load_model(source), tmp_path)
    model = load_model(tmp_path, sharding=choose, param_dtype="bfloat16")
    assert asked == {path: (shape, "bfloat16") for path, (shape, _) in specs(model).items()}
    assert [shard.data.shape for shard in model[1].bias[...].addressable_shards] == [(4,), (4,)]
    assert model[1].kernel[...].sharding == jax.NamedSharding(mesh, jax.P())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda mesh: "model", "must be a Mesh"),
        (lambda mesh: jax.P("model"), "names no mesh"),
        (lambda mesh: lambda path, x: "model", "but gave 'model' for `0.embedding`"),
        (lambda mesh: lambda path, x: jax.NamedSharding(mesh, jax.P("model")), r"`0.embedding`.*its shape \(9, 6\)"),
        (lambda mesh: lambda path, x: jax.NamedSharding(make_mesh(data=x.ndim), jax.P()), "one mesh"),
    ],
)
def test_a_bad_sharding_is_explained(source, make, message):
    with pytest.raises(ConversionError, match=message):
        load_model(source, sharding=make(make_mesh(model=2)))


@pytest.mark.parametrize("axis_type", [pytest.param(AxisType.Auto, marks=pytest.mark.slow), AxisType.Explicit])
def test_training_and_saving(source, tmp_path, axis_type):
    ids, plain = np.array([0, 3, 8, 3], np.int32), load_model(source)
    expected = train(plain, [ids])
    with jax.set_mesh(mesh := make_mesh(axis_type, data=2, model=2)):
        model = load_model(source, sharding=mesh)
        before = specs(model)
        assert_close(train(model, [jax.device_put(ids, jax.P("data"))]), expected)
        save_model(model, tmp_path)
        assert_close(export_weights(model, "torch"), export_weights(plain, "torch"))
    assert_close(nnx.state(load_model(tmp_path)), nnx.state(plain))
    if axis_type is AxisType.Explicit:  # on Auto axes, `jit` may choose others
        assert specs(model) == before


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_a_sharded_model_is_adapted_quantised_and_exported(torch, rng, tmp_path, axis_type):
    onnxruntime = pytest.importorskip("onnxruntime")
    blocks = (torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.ReLU(), torch.nn.Linear(6, 4)) for _ in range(2))
    source, x = torch.nn.Sequential(*blocks), normal(rng, 8, 4)

    def tune(x, **options):
        model = convert(source, [np.asarray(x)], "traced", **options)
        scales = {name: scale.values for name, scale in int8_scales(quantize(model, [x]), {}).items()}
        add_lora(model, rank=2, rngs=nnx.Rngs(0))
        return model, (train(model, [x]), export_weights(model, "torch"), scales)

    plain, expected = tune(x)
    with jax.set_mesh(mesh := make_mesh(axis_type, data=2)):
        by_batch = jax.device_put(x, jax.P("data"))
        model, actual = tune(by_batch, sharding=mesh, remat=True)
        export_onnx(model, tmp_path / "model.onnx", by_batch)
    assert_close(actual, expected)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_close(session.run(None, {session.get_inputs()[0].name: x}), plain(x))


def test_positions_and_remat_under_shard_map(torch, rng):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.positions = torch.nn.Embedding(9, 3)

        def forward(self, x):
            return x * self.positions(torch.arange(x.size(1)) + 2)

    source, x = torch.nn.Sequential(Block(), Block()), normal(rng, 4, 5, 3)
    model = convert(source, [x], "scripted", remat=True)
    by_batch = jax.shard_map(model, mesh=make_mesh(data=2), in_specs=jax.P("data"), out_specs=jax.P("data"))
    assert_close(jax.jit(by_batch)(x), source(torch.tensor(x)).detach().numpy())


def test_outputs_on_explicit_axes_are_split_as_the_inputs(source):
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit, data=2)):
        model, ids = load_model(source, sharding=mesh), jax.device_put(np.array([0, 3, 8, 3]), jax.P("data"))
        assert nnx.jit(lambda model, ids: model(ids))(model, ids).sharding.spec == jax.P("data", None)
        rows = model[0](ids)
    assert rows.sharding.spec == jax.P("data", None)
    assert_close(rows, np.asarray(model[0].embedding[...])[[0, 3, 8, 3]])


@pytest.mark.parametrize("kind", ["traced", "packed", pytest.param("MMDNN", marks=pytest.mark.slow)])
def test_recurrent_and_ragged_models_have_gradients_on_explicit_axes(kind):
    """A missing sharding is an error while JAX traces, so nothing needs compiling."""
    path, inputs = stored.read(kind)
    inputs = jax.tree.map(lambda x: np.concatenate([x, x]), inputs)
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit, data=2)):
        model = load_model(path, sharding=mesh)
        model.train()
        inputs = jax.tree.map(lambda x: jax.device_put(x, jax.P(None if len(x) % 2 else "data")), inputs)
        gradients = nnx.eval_shape(nnx.grad(lambda model: jax.tree.leaves(model(*inputs))[0].sum()), model)
    weights = nnx.state(model, nnx.Param)
    assert any(any(weight.sharding.spec) for weight in jax.tree.leaves(weights))
    assert [x.shape for x in jax.tree.leaves(gradients)] == [x.shape for x in jax.tree.leaves(weights)]


@pytest.mark.slow
def test_from_pretrained_and_back(torch, rng, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=8, n_layer=2, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    )
    source = transformers.GPT2LMHeadModel(config)
    source.save_pretrained(tmp_path / "source")
    ids = rng.integers(0, 50, (4, 7))
    source(torch.tensor(ids), labels=torch.tensor(ids)).loss.backward()
    torch.optim.SGD(source.parameters(), lr=0.5).step()

    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit, data=2, model=2)):
        model = from_pretrained(tmp_path / "source", sharding=mesh, remat=True)
        step = nnx.jit(nnx.grad(lambda model, ids: model(ids, labels=ids).loss))
        gradients = step(model, jax.device_put(ids, jax.P("data")))
        nnx.update(model, jax.tree.map(lambda x, g: x - 0.5 * g, nnx.state(model, nnx.Param), gradients))
        save_pretrained(model, tmp_path / "tuned")
        tokens = generate(model, jax.device_put(ids, jax.P("data")), max_new_tokens=3, pad_token_id=0)
    prompt = torch.tensor(ids)
    expected = source.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=3, pad_token_id=0)
    np.testing.assert_array_equal(tokens, expected)
    tuned = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "tuned")
    assert_close(*({name: x.numpy() for name, x in each.state_dict().items()} for each in (tuned, source)))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="JAX's collectives between CPU processes")
def test_two_processes(torch, tmp_path):
    pytest.importorskip("onnxruntime")
    large = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(24)))
    save_model(load_model(torch.jit.script(large)), tmp_path / "large")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, two_processes.__file__, address]
    processes = [subprocess.Popen([*command, str(index), tmp_path], env=environment) for index in range(2)]
    try:
        model = load_model(stored.read(two_processes.KIND)[0])
        losses = train(model, two_processes.batch())
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    expected = {name: x.numpy() for name, x in large.state_dict().items()}
    assert_close(dict(read_checkpoint(tmp_path / "written/weights.safetensors")), expected, 0)
    weights = export_weights(model, "paddle")
    for axis_type in AXIS_TYPES:
        folder = tmp_path / axis_type.name
        assert_close(dict(read_checkpoint(folder / "weights.safetensors")), weights)
        assert_close(export_weights(load_model(folder / "paddle"), "paddle"), weights)
        assert (folder / "model.onnx").exists() == (axis_type is AxisType.Explicit)
        for index in range(2):
            assert_close(dict(np.load(folder / f"process{index}.npz")), weights | {"losses": np.array(losses)})
