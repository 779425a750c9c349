"""`export_weights`: the source takes the result strictly, and then computes what we do."""

import pickle
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import stored
from capturing import assert_same, convert
from flax import nnx
from parity import DATA, assert_close, build, normal, randomize, to_numpy

import fusedops
from converters import ConversionError, export_weights, load_model, load_weights, quantize, read_checkpoint


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape, actual[name].tobytes()) == (
            array.dtype,
            array.shape,
            array.tobytes(),
        )


def send(torch, module, source):
    source.load_state_dict({name: torch.from_numpy(array) for name, array in export_weights(module, "torch").items()})
    return source


@pytest.fixture
def zoo():
    return pytest.importorskip("zoo", exc_type=ModuleNotFoundError)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("kind", [*stored.MODELS, "pnnx/mha_bias_kv", "pnnx/lstm_proj", "scales/multi_gru"])
def test_a_file_s_tensors_come_back_bit_for_bit(kind, fuse):
    path, _ = stored.read(kind)
    checkpoint = read_checkpoint(path)
    assert_identical(export_weights(load_model(path, fuse=fuse), checkpoint.framework), checkpoint)


@pytest.mark.parametrize("kind", ["ProgramDesc", "PIR", "MMDNN"])
def test_an_untouched_pdiparams_is_the_same_file(tmp_path, kind):
    path, _ = stored.read(kind)
    export_weights(load_model(path), "paddle", tmp_path / "new.pdiparams")
    assert (tmp_path / "new.pdiparams").read_bytes() == path.with_suffix(".pdiparams").read_bytes()


@pytest.mark.parametrize("form", ["traced", "scripted", "exported"])
@pytest.mark.slow
def test_pytorch_takes_back_a_changed_model(torch, zoo, rng, form):
    source, ids = randomize(zoo.Tagger(), rng).eval(), rng.integers(11, size=(2, 5))
    source.unused = torch.nn.BatchNorm1d(3).half()
    model = convert(source, [ids], form)
    assert export_weights(model, "torch")["unused.weight"].dtype == np.float16
    model = stored.perturb(model, rng)
    model.mix, source.mix = nnx.Linear(6, 6, use_bias=False, rngs=nnx.Rngs(0)), torch.nn.Linear(6, 6, bias=False)
    assert_same(send(torch, model, source), model, ids)


def test_hand_written_attention_goes_back_as_it_was_written(torch, zoo, rng):
    source, inputs = zoo.HandWritten().eval(), [normal(rng, 2, 5, 12), normal(rng, 2, 1, 1, 5)]
    source.register_buffer("scratch", torch.ones(30), persistent=False)
    model = stored.perturb(convert(source, inputs, "exported"), rng)
    model.key = nnx.Linear(12, 12, rngs=nnx.Rngs(0))
    assert_same(send(torch, model, source), model, *inputs)


class Ported(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.ConvTranspose(3, 4, (2,), padding=1, rngs=rngs), fusedops.BatchNorm(4)
        self.recurrent = fusedops.LSTM(4, 3, num_layers=2, bidirectional=True, rngs=rngs)
        self.attention, self.fc = fusedops.MultiHeadAttention(6, 2, rngs=rngs), nnx.Linear(6, 5, rngs=rngs)

    def __call__(self, x):
        return self.fc(self.attention(self.recurrent(self.norm(self.conv(x.swapaxes(1, 2)), True))[0]))


def torch_original(torch, zoo, reparametrize=lambda layer: layer):
    def forward(self, x):
        x = self.lstm(self.norm(self.conv(x)).transpose(1, 2))[0]
        return self.fc(self.attention(x, x, x)[0])

    nn = torch.nn
    layers = {"conv": reparametrize(nn.ConvTranspose1d(3, 4, 2)), "norm": nn.BatchNorm1d(4)}
    layers |= {"lstm": nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), "fc": reparametrize(nn.Linear(6, 5))}
    return zoo.Function(
        forward, **layers, attention=nn.MultiheadAttention(6, 2, batch_first=True), extra=nn.PReLU()
    ).eval()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "how",
    ["weight_norm", "parametrizations.weight_norm", "spectral_norm", "parametrizations.spectral_norm", "pruned"],
)
def test_a_ported_module_goes_back_under_the_source_s_names(torch, zoo, rng, how):
    from torch.nn.utils import prune

    def reparametrize(layer):
        if how == "pruned":
            return prune.random_unstructured(layer, "weight", 0.3)
        return getattr(torch.nn.utils.parametrizations if "." in how else torch.nn.utils, how.split(".")[-1])(layer)

    source = torch_original(torch, zoo, reparametrize)
    wrapped = {f"state_dict.module.{name}": tensor for name, tensor in source.state_dict().items()}
    module = nnx.clone(stored.perturb(build(Ported, wrapped, rename={"lstm": "recurrent", "extra": None}), rng))
    assert_same(send(torch, module, source), module, normal(rng, 2, 3, 7))


def test_a_ported_module_keeps_dtypes_and_sends_a_new_head(torch, zoo, rng, tmp_path):
    state = randomize(torch_original(torch, zoo), rng).bfloat16().state_dict()
    torch.save(state, tmp_path / "source.pt")
    module = build(Ported, tmp_path / "source.pt", rename={"lstm": "recurrent"}, strict=False)
    export_weights(module, "torch", tmp_path / "back.safetensors")
    torch.testing.assert_close(
        pytest.importorskip("safetensors.torch").load_file(tmp_path / "back.safetensors"), state, rtol=0, atol=0
    )
    module.fc = nnx.Linear(6, 2, rngs=nnx.Rngs(0))
    assert export_weights(module, "torch")["fc.weight"].shape == (2, 6)


def paddle_original(paddle):
    class Original(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = paddle.nn.Conv1DTranspose(3, 4, 2), paddle.nn.BatchNorm1D(4)
            self.recurrent = paddle.nn.LSTM(4, 3, 2, "bidirect")
            self.attention, self.fc = paddle.nn.MultiHeadAttention(6, 2), paddle.nn.Linear(6, 5)

        def forward(self, x):
            return self.fc(self.attention(self.recurrent(self.norm(self.conv(x)).transpose([0, 2, 1]))[0]))

    source = Original()
    source.eval()
    return source


@pytest.mark.parametrize("how", ["new", "ported", "converted"])
def test_paddle_takes_back_a_pdparams(paddle, rng, tmp_path, how):
    source, x = randomize(paddle_original(paddle), rng), normal(rng, 2, 3, 7)
    if how == "converted":
        source.unused = paddle.nn.Linear(2, 3)
    module = load_model(source, x) if how == "converted" else Ported(nnx.Rngs(0))
    if how == "ported":
        load_weights(module, source.state_dict())
    export_weights(stored.perturb(module, rng), "paddle", tmp_path / "back.pdparams")
    assert source.set_state_dict(paddle.load(str(tmp_path / "back.pdparams"))) == ([], [])
    assert_close(nnx.jit(lambda module: module(x))(module), to_numpy(source(paddle.to_tensor(x))))
    assert read_checkpoint(tmp_path / "back.pdparams").framework == "paddle"


def test_the_original_program_runs_with_new_weights(paddle, rng, tmp_path):
    path, (x,) = stored.read("files/paddle3_jit_crnn")
    model = stored.perturb(load_model(path), rng)
    export_weights(model, "paddle", tmp_path / "model.pdiparams")
    shutil.copy(path, tmp_path / "model.json")
    assert_close(
        nnx.jit(lambda model: model(x))(model), to_numpy(paddle.jit.load(str(tmp_path / "model"))(paddle.to_tensor(x)))
    )


def test_what_the_source_could_not_take_is_refused(tmp_path):
    model, kept = load_model(stored.read("ProgramDesc")[0]), tmp_path / "kept.pdiparams"
    kept.write_bytes(b"before")
    with pytest.raises(ConversionError, match="came from paddle"):
        export_weights(model, "torch")
    with pytest.raises(ValueError, match=r"must end in \.safetensors or"):
        export_weights(model, "paddle", tmp_path / "model.bin")
    model[-1] = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    with pytest.raises(ConversionError, match=r"The program needs \['linear.*replaced"):
        export_weights(model, "paddle", kept)
    with pytest.raises(ConversionError, match="fused for the XPU"):
        export_weights(load_model(DATA / "mmdnn/model/fused.pdmodel"), "paddle", kept)
    assert [(path, path.read_bytes()) for path in tmp_path.iterdir()] == [(kept, b"before")]

    linear = build(lambda rngs: nnx.Linear(2, 3, use_bias=False, rngs=rngs), {"weight": np.ones((3, 2), np.float16)})
    linear.kernel.set_value(jnp.full((2, 3), 1e6))
    with pytest.raises(ConversionError, match="do not fit in float16"):
        export_weights(linear, "torch", dtype="float16")


def test_a_frozen_model_is_refused(torch, rng):
    with pytest.raises(ConversionError, match="frozen"):
        export_weights(convert(torch.nn.Linear(30, 4).eval(), [normal(rng, 2, 30)], "frozen"), "torch")


def test_a_program_s_pdparams_has_the_layer_s_names_if_they_are_known(tmp_path):
    export_weights(load_model(stored.read("ProgramDesc")[0]), "paddle", tmp_path / "back.pdparams")
    info = pickle.loads((DATA / "files/paddle2_jit_crnn/inference.pdiparams.info").read_bytes())
    named = {entry["structured_name"] for entry in info.values() if "structured_name" in entry}
    assert read_checkpoint(tmp_path / "back.pdparams").keys() >= named > {"fc.weight"}
    with pytest.warns(UserWarning, match="use_structured_name=False"):
        export_weights(load_model(stored.read("PIR")[0]), "paddle", tmp_path / "back.pdparams")


def test_a_quantised_model_without_biases_goes_back(torch, rng):
    nn, x = torch.nn, normal(rng, 5, 3)
    source = randomize(nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4, affine=False)), rng).eval()
    model = convert(source, [x], "traced")
    assert_same(send(torch, quantize(model, [x]), source), model, x)
