"""Exported layers, run by onnxruntime."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from parity import DATA, assert_close, build, normal, randomize, to_numpy

import fusedops
from converters import ConversionError, export_onnx, load_model

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnx_ir")

CELLS = {
    "lstm": (fusedops.LSTM, {}),
    "gru": (fusedops.GRU, {}),
    "tanh": (fusedops.SimpleRNN, {"activation": "tanh"}),
    "relu": (fusedops.SimpleRNN, {"activation": "relu"}),
}
DEEP = {"num_layers": 2, "bidirectional": True}


@pytest.fixture
def exported(tmp_path):
    """Exports a layer, checks the file, and returns a function of the model's inputs."""

    def export(layer, **options):
        export_onnx(layer, path := tmp_path / "layer.onnx", **options)
        onnx.checker.check_model(path, full_check=True)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, settings)
        names = [argument.name for argument in session.get_inputs()]
        return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))

    return export


def twins(torch, rng, cell, **options):
    kind, own = CELLS[cell]
    theirs = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(cell, torch.nn.RNN)
    renamed = {{"activation": "nonlinearity", "use_bias": "bias"}.get(k, k): v for k, v in (own | options).items()}
    source = randomize(theirs(3, 5, **renamed), rng)
    return source, build(lambda rngs: kind(3, 5, **own, **options, rngs=rngs), source)


def states_for(layer, rng, batch):
    return [normal(rng, len(layer.cells), batch, 5) for _ in range(1 + isinstance(layer, fusedops.LSTM))]


def as_state(parts):
    return tuple(parts) if len(parts) > 1 else parts[0] if parts else None


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    ("lengths", "state", "options"),
    [
        (False, False, {"batch_first": True}),
        (False, True, {"batch_first": False, "num_layers": 3, "use_bias": False}),
        (True, False, {"batch_first": False, "bidirectional": True}),
        (True, True, {"batch_first": True, **DEEP}),
    ],
    ids=["plain", "stacked", "bidirectional", "both"],
)
def test_matches_torch(torch, exported, rng, cell, lengths, state, options):
    source, layer = twins(torch, rng, cell, **options)
    run, packing, first = exported(layer, lengths=lengths, state=state), torch.nn.utils.rnn, layer.batch_first
    for steps, counts in [(7, [2, 7, 1, 4]), (6, [3, 5])]:
        x = normal(rng, *((len(counts), steps) if first else (steps, len(counts))), 3)
        states = states_for(layer, rng, len(counts)) if state else []
        given = torch.tensor(x)
        given = packing.pack_padded_sequence(given, counts, first, enforce_sorted=False) if lengths else given
        y, final = source(given, as_state(list(map(torch.tensor, states))))
        y = packing.pad_packed_sequence(y, first, total_length=steps)[0] if lengths else y
        assert_close(run(x, *[np.int32(counts)] * lengths, *states), jax.tree.map(to_numpy, (y, final)))


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("state", [pytest.param(False, marks=pytest.mark.slow), True])
def test_an_empty_sequence_keeps_its_state(torch, exported, rng, cell, state):
    source, layer = twins(torch, rng, cell, batch_first=True, **DEEP)
    run, x = exported(layer, lengths=True, state=state), normal(rng, 3, 7, 3)
    states = [part * state for part in states_for(layer, rng, 3)]
    x[::2] = x[1, 4:] = np.nan  # padding is never read
    y, final = source(torch.tensor(x[1, :4]), as_state([torch.tensor(part[:, 1]) for part in states]))
    expected = [np.zeros((3, 7, 10)), *map(np.copy, states)]
    assert_close(run(x, np.int32([0, 0, 0]), *states * state), expected)
    expected[0][1, :4] = to_numpy(y)
    for part, tensor in zip(expected[1:], jax.tree.leaves(final), strict=True):
        part[:, 1] = to_numpy(tensor)
    assert_close(run(x, np.int32([0, 4, 0]), *states * state), expected)


@pytest.mark.parametrize("cell", ["lstm", *(pytest.param(cell, marks=pytest.mark.slow) for cell in ("gru", "relu"))])
def test_every_opset(exported, tmp_path, rng, cell):
    kind, options = CELLS[cell]
    layer = kind(3, 5, **options, **DEEP, rngs=nnx.Rngs(0))
    x, lengths, states = normal(rng, 3, 7, 3), np.int32([7, 0, 2]), states_for(layer, rng, 3)
    expected = nnx.jit(kind.__call__)(layer, x, as_state(states), lengths=lengths)
    for opset in (7, 14, 18, 23):
        assert_close(exported(layer, lengths=True, state=True, opset=opset)(x, lengths, *states), expected)
        assert [entry.version for entry in onnx.load(tmp_path / "layer.onnx").opset_import] == [max(opset, 14)]
    export_onnx(layer, tmp_path / "newest.onnx", lengths=True, state=True, opset=onnx.defs.onnx_opset_version())
    onnx.checker.check_model(tmp_path / "newest.onnx", full_check=True)  # onnxruntime lags behind


def test_the_documented_names_and_a_projection(torch, rng, tmp_path):
    source, layer = twins(torch, rng, "lstm", batch_first=True, proj_size=2)
    export_onnx(layer, tmp_path / "layer.onnx", lengths=True, state=True, check=True)
    session = onnxruntime.InferenceSession(tmp_path / "layer.onnx")
    assert [x.name for x in session.get_inputs()] == ["x", "lengths", "h0", "c0"]
    x, h0, c0 = normal(rng, 4, 7, 3), normal(rng, 1, 4, 2), normal(rng, 1, 4, 5)
    results = session.run(["y", "h", "c"], {"x": x, "lengths": np.full(4, 7, np.int32), "h0": h0, "c0": c0})
    assert_close(results, jax.tree.map(to_numpy, source(torch.tensor(x), (torch.tensor(h0), torch.tensor(c0)))))


@pytest.mark.parametrize(("reset_after", "missing"), [(False, None), (False, "bias_hh"), (True, "bias_ih")])
def test_what_torch_lacks(exported, rng, reset_after, missing):
    """Either place for the reset gate, one bias of two, and weights in half precision. Dropout is left out."""
    options = {"reset_after": reset_after, "dropout_rate": 0.5, "param_dtype": jnp.bfloat16}
    layer = fusedops.GRU(3, 5, **options, **DEEP, rngs=nnx.Rngs(0))
    if missing:
        setattr(layer.cells[1], missing, None)
    x, lengths = normal(rng, 3, 7, 3), np.int32([7, 0, 2])
    expected = nnx.jit(lambda layer: layer(x, lengths=lengths, deterministic=True))(layer)
    assert_close(exported(layer, lengths=True)(x, lengths), expected)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda rngs: nnx.Linear(3, 5, rngs=rngs), {}, "got a Linear"),
        (lambda rngs: fusedops.GRU(3, 5, rngs=rngs), {}, "no weights yet"),
        (lambda rngs: fusedops.GRU(3, 5, rngs=rngs), {"opset": 6}, "between 7 and"),
        (lambda rngs: fusedops.GRU(3, 5, rngs=rngs), {"opset": 1000}, "between 7 and"),
    ],
)
def test_refusals_write_nothing(tmp_path, make, options, message):
    with pytest.raises(ConversionError, match=message):
        export_onnx(nnx.eval_shape(lambda: make(nnx.Rngs(0))), tmp_path / "layer.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_without_onnx_the_error_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setattr("converters.export.onnx.onnx", None)
    with pytest.raises(ModuleNotFoundError, match=r"fusedops\[onnx\]"):
        export_onnx(nnx.eval_shape(lambda: fusedops.GRU(3, 5, rngs=nnx.Rngs(0))), tmp_path / "layer.onnx")


@pytest.mark.parametrize("folder", sorted((DATA / "fused-rnn").iterdir()), ids=lambda folder: folder.name)
def test_the_layer_of_a_paddle_program(exported, rng, folder):
    (layer,), lengths = load_model(folder), np.int32([6, 0, 2, 5])
    x = normal(rng, *((4, 6) if layer.batch_first else (6, 4)), layer.input_size)
    state = [normal(rng, len(layer.cells), 4, layer.hidden_size) for _ in range(1 + isinstance(layer, fusedops.LSTM))]
    expected = jax.jit(lambda layer: layer(x, as_state(state), lengths=lengths))(layer)
    assert_close(exported(layer, lengths=True, state=True)(x, lengths, *state), expected)
