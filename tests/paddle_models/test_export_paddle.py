"""`export_paddle`: what it writes runs in Paddle's predictor, and gives what the Flax model gives."""

import collections
import contextlib
import shutil

import numpy as np
import optax
import pytest
import released
import stored
from flax import nnx
from paddle_checks import DATA, outputs_of, run
from paddle_writer import as_pir
from parity import assert_close, normal, randomize, randomize_flax
from test_paddle_quantized import after_training

import fusedops
from converters import (
    ConversionError,
    ConversionWarning,
    add_lora,
    export_paddle,
    export_weights,
    int8_weights,
    load_model,
    quantize,
    save_model,
    verify,
)
from converters.formats import paddle_model
from converters.formats.paddle_program import walk
from converters.int8.layers import Rounded
from converters.int8.results import remove_rounding

pytestmark = pytest.mark.filterwarnings("ignore:On a CPU, the predictor")

RNGS = nnx.Rngs(0)
DIALECTS = ["ProgramDesc", "PIR"]
slow = pytest.mark.slow


def program_at(path):
    return paddle_model.read_program(paddle_model.Files(path))


def kinds(path):
    return collections.Counter(op.type.removeprefix("pd_op.").rstrip("_") for op in walk(program_at(path).operations))


def predict(paddle, path, x):
    if isinstance(x, fusedops.Ragged):
        rows, offsets = x.to_lod()
        with paddle.pir_utils.OldIrGuard():
            return released.predict(
                paddle, path, path.with_suffix(".pdiparams"), x=np.int64(rows), offsets=list(offsets)
            )
    return released.predict(paddle, path, path.with_suffix(".pdiparams"), x=x)


def as_the_predictor_runs(model, path):
    """It takes the rounding of activations out of PIR. Only our own reader can check that part."""
    if path.suffix != ".json":
        return model
    remove_rounding(model := nnx.clone(model))
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, Rounded):
            if getattr(layer, "bias", None) is not None:
                layer.bias[...] = layer.round_bias(layer.bias[...])
            layer.input_range = None
    return model


def assert_exports(paddle, model, x, prefix, tolerance=1e-5):
    path = export_paddle(model, prefix)
    model = as_the_predictor_runs(model, path)
    ours = [y.to_lod()[0] if isinstance(y, fusedops.Ragged) else y for y in outputs_of(run(model, x))]
    assert_close(ours, predict(paddle, path, x), tolerance)
    return path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A network with two heads, in each dialect."""
    paddle = pytest.importorskip("paddle")
    nn = paddle.nn

    class Network(nn.Layer):
        def __init__(self):
            super().__init__()
            self.stem, self.norm = nn.Conv2D(3, 4, 3, padding=1, bias_attr=False), nn.BatchNorm2D(4)
            self.depthwise, self.point = nn.Conv2D(4, 4, 3, padding=1, groups=4), nn.Conv2D(4, 4, 1)
            self.up, self.fc = nn.Conv2DTranspose(4, 1, 2, stride=2), nn.Linear(4, 5)

        def forward(self, x):
            x = nn.functional.relu(self.norm(self.stem(x)))
            x = self.point(nn.functional.hardswish(self.depthwise(x))) + x
            return nn.functional.hardsigmoid(self.up(x)), nn.functional.softmax(self.fc(x.mean([2, 3])))

    source, folder = randomize(Network(), np.random.default_rng(1)), tmp_path_factory.mktemp("network")
    source.eval()
    specs = [paddle.static.InputSpec([None, 3, None, None])]
    paddle.jit.save(source, str(folder / "pir"), specs)
    with paddle.pir_utils.DygraphOldIrGuard():
        paddle.jit.save(source, str(folder / "desc"), specs)
    shutil.copy(folder / "desc.pdiparams.info", folder / "pir.pdiparams.info")  # for the layers' paths
    return {"ProgramDesc": folder / "desc.pdmodel", "PIR": folder / "pir.json", "live": source}


def load(files, dialect, **options):
    return load_model(files[dialect], **options)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_new_heads_are_written_and_come_back(paddle, rng, files, tmp_path, dialect):
    model, x = load(files, dialect), normal(rng, 2, 3, 6, 7)
    model.fc = nnx.Linear(4, 9, rngs=RNGS)
    model.up = nnx.ConvTranspose(4, 3, (2, 2), (2, 2), rngs=RNGS)
    save_model(randomize_flax(model, rng), tmp_path / "saved")
    path = assert_exports(paddle, load_model(tmp_path / "saved"), x, tmp_path / "new/inference")
    assert path.suffix == files[dialect].suffix
    program = program_at(path)
    assert [program.variables[name].shape[1] for name in program.outputs] == [3, 9]
    again = load_model(path)
    assert (again.fc.out_features, again.up.out_features) == (9, 3)
    assert_close(run(again, x), run(model, x))


REPLACEMENTS = {
    "a wider middle": lambda: {
        "depthwise": nnx.Conv(4, 6, (5, 3), kernel_dilation=(1, 2), use_bias=False, rngs=RNGS),
        "point": nnx.Conv(6, 4, (3, 3), padding=1, feature_group_count=2, rngs=RNGS),
    },
    "a strided stem with a bias": lambda: {
        "stem": nnx.Conv(3, 4, (3, 2), 2, rngs=RNGS),
        "norm": nnx.BatchNorm(4, epsilon=1e-3, use_bias=False, use_running_average=True, rngs=RNGS),
        "up": nnx.ConvTranspose(4, 2, (3, 2), (2, 3), padding="VALID", transpose_kernel=True, rngs=RNGS),
    },
    "an uneven transposed convolution": lambda: {"up": nnx.ConvTranspose(4, 2, (3, 5), (2, 2), rngs=RNGS)},
}


@pytest.mark.parametrize("dialect", ["ProgramDesc", pytest.param("PIR", marks=slow)])
@pytest.mark.parametrize("name", REPLACEMENTS)
def test_a_new_layer_brings_its_own_settings(paddle, rng, files, tmp_path, dialect, name):
    model = load(files, dialect)
    for path, layer in REPLACEMENTS[name]().items():
        setattr(model, path, randomize_flax(layer, rng))
    assert_exports(paddle, model, normal(rng, 2, 3, 6, 7), tmp_path / "new")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_program_returns_what_the_model_does_unless_told_otherwise(paddle, rng, files, tmp_path, dialect):
    model, x = load(files, dialect, outputs=["fc", "norm"]), normal(rng, 2, 3, 6, 7)
    model.fc = nnx.Linear(4, 9, rngs=RNGS)
    path = assert_exports(paddle, model, x, tmp_path / "logits")
    assert not {"softmax", "conv2d_transpose"} & kinds(path).keys()
    _, probabilities = predict(paddle, export_paddle(model, tmp_path / "whole", source_outputs=True), x)
    assert_close(probabilities, nnx.softmax(run(model, x)[0]))


@slow
@pytest.mark.parametrize("round_results", [True, False])
@pytest.mark.parametrize("dialect", ["ProgramDesc", "PIR"])
def test_a_quantised_model_is_written_with_its_rounding(paddle, rng, files, tmp_path, dialect, round_results):
    model, x = load(files, dialect), normal(rng, 2, 3, 6, 7)
    model.fc = nnx.Linear(4, 9, rngs=RNGS)
    model = quantize(model, [0.8 * x], round_results=round_results)
    path = assert_exports(paddle, model, x, tmp_path / "int8")
    counts = kinds(path)
    assert counts["dequantize_linear"] == (16 if round_results else 10)
    assert not counts["batch_norm"]
    if dialect == "ProgramDesc":
        weights = program_at(path).weights
        weights |= {structured: weights[name] for name, structured in program_at(path).structured_names.items()}
        for name, (integers, _) in int8_weights(model).items():
            np.testing.assert_array_equal(weights[name], integers, strict=True)
    else:
        with pytest.warns(ConversionWarning, match="takes `quantize_linear` out"):
            export_paddle(model, tmp_path / "int8")
    again = load_model(path)
    assert isinstance(again.stem, nnx.Conv)
    assert_close(run(again, x), run(model, x))


@slow
def test_swapped_layers_are_written_swapped(paddle, rng, tmp_path):
    def block():
        return paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.BatchNorm1D(4), paddle.nn.Tanh())

    source, x = paddle.nn.Sequential(block(), block(), paddle.nn.Linear(4, 3)), normal(rng, 5, 4)
    source.set_state_dict({name: np.float32(rng.uniform(0.1, 1, w.shape)) for name, w in source.state_dict().items()})
    source.eval()
    live = load_model(source, paddle.static.InputSpec([None, 4]))
    from_file = load_model(export_paddle(live, tmp_path / "original"))
    swapped = paddle.nn.Sequential(source[1], source[0], source[2])
    swapped.eval()
    for model in (live, from_file):
        model[0], model[1] = model[1], model[0]
        assert_close(run(model, x), [swapped(paddle.to_tensor(x)).numpy()])
        assert_exports(paddle, model, x, tmp_path / "swapped")
        export_weights(model, "paddle", tmp_path / "weights.pdparams")
        written = paddle.load(str(tmp_path / "weights.pdparams"))
        for name, weight in swapped.state_dict().items():
            np.testing.assert_array_equal(np.asarray(written[name]), weight.numpy(), name)
    report = verify(swapped, x, model=live)
    assert report.ok
    assert report.parameters == (71, 71)


def test_a_live_layer_is_written_too(paddle, rng, files, tmp_path):
    model = load_model(files["live"], paddle.static.InputSpec([None, 3, None, None]))
    model.fc, x = nnx.Linear(4, 9, rngs=RNGS), normal(rng, 2, 3, 6, 7)
    assert_exports(paddle, quantize(model, [x], round_results=True), x, tmp_path / "int8")
    layer = paddle.jit.load(str(assert_exports(paddle, model, x, tmp_path / "float").with_suffix("")))
    layer.eval()
    assert_close(run(model, x), [y.numpy() for y in layer(paddle.to_tensor(x))])


@slow
@pytest.mark.parametrize("kind", ["ProgramDesc", "packed", "files/paddle3_jit_crnn"])
def test_recurrent_layers_are_written(paddle, rng, tmp_path, kind):
    path, (x,) = stored.read(kind)
    model = stored.perturb(load_model(path), rng)
    assert_exports(paddle, model, x, tmp_path / "float")
    assert kinds(assert_exports(paddle, quantize(model, [x], round_results=True), x, tmp_path / "int8"))[
        "quantize_linear"
    ]


@slow
@pytest.mark.parametrize("kind", ["PIR", "files/paddle2_jit_transformer"])
def test_attention_is_written(paddle, rng, tmp_path, kind):
    path, inputs = stored.read(kind)
    model = stored.perturb(load_model(path), rng)
    for each in (model, quantize(model, [inputs])):
        path = export_paddle(each, tmp_path / "model")
        assert verify(path, *inputs, model=Whole(as_the_predictor_runs(each, path))).ok
        assert_close(run(load_model(path), *inputs), run(each, *inputs))


class Whole(nnx.Module):
    """Makes `verify` compare the outputs alone."""

    def __init__(self, model):
        self.model = model

    def __call__(self, *inputs):
        return self.model(*inputs)


@pytest.mark.parametrize("dialect", ["ProgramDesc", pytest.param("PIR", marks=slow)])
def test_a_loop_is_kept_with_the_changes_inside_it(paddle, rng, tmp_path, dialect):
    class Repeats(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.step, self.head = paddle.nn.Linear(4, 4, bias_attr=False), paddle.nn.Linear(4, 3)

        def forward(self, x):
            for _ in range(paddle.shape(x)[0]):
                x = paddle.nn.functional.hardsigmoid(self.step(x))
            return self.head(x)

    with paddle.pir_utils.DygraphOldIrGuard() if dialect == "ProgramDesc" else contextlib.nullcontext():
        paddle.jit.save(Repeats(), str(tmp_path / "source/model"), [paddle.static.InputSpec([None, 4])])
    model, x = load_model(tmp_path / "source"), normal(rng, 3, 4)
    model[0], model[1] = randomize_flax(nnx.Linear(4, 4, rngs=RNGS), rng), nnx.Linear(4, 7, rngs=RNGS)
    assert kinds(assert_exports(paddle, model, x, tmp_path / "float"))["while"] == 1
    assert_exports(paddle, quantize(model, [x]), x, tmp_path / "int8")


def test_every_stored_program_is_written_as_it_was_read(tmp_path):
    cases = [*DATA.glob("programdesc-loops/*/model.pdmodel"), *DATA.glob("fused-rnn/pir_gru_bi*/*.json")]
    cases = [path for path in cases if path.name != "case.json"]
    assert len(cases) > 8
    for path in cases:
        before, after = program_at(path), program_at(export_paddle(load_model(path), tmp_path / path.parent.name))
        assert (after.inputs, after.outputs, after.operations) == (before.inputs, before.outputs, before.operations)
        np.testing.assert_equal(dict(after.weights), dict(before.weights))


def test_what_the_program_cannot_say_is_refused_before_anything_is_written(files, tmp_path):
    class Doubled(nnx.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    for path, layer, cause in [
        (
            "fc",
            nnx.Sequential(nnx.Linear(4, 9, rngs=RNGS)),
            "`fc`: the program has a Linear there, and now it is a Seq",
        ),
        ("fc", Doubled(4, 9, rngs=RNGS), "now it is a Doubled"),
        ("stem", nnx.Conv(3, 4, (3, 3), padding="CIRCULAR", rngs=RNGS), "no CIRCULAR padding"),
        ("stem", nnx.Conv(3, 4, (3, 3), input_dilation=2, padding=1, rngs=RNGS), "its `input_dilation` is 2"),
    ]:
        model = load(files, "PIR")
        setattr(model, path, layer)
        with pytest.raises(ConversionError, match=cause):
            export_paddle(model, tmp_path / "model")
    model = load_model(stored.read("PIR")[0])
    model.dropout = nnx.Linear(8, 8, rngs=RNGS)
    with pytest.raises(ConversionError, match="has a Dropout there"):
        export_paddle(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())

    with pytest.raises(ConversionError, match="came from PyTorch"):
        export_paddle(load_model(stored.read("traced")[0]), tmp_path / "model")
    with pytest.raises(ConversionError, match="saved by an earlier version"):
        export_paddle(load_model(DATA / "saved/version-1/packed"), tmp_path / "model")
    weights = export_paddle(load(files, "PIR"), tmp_path / "model").with_suffix(".pdiparams").read_bytes()
    with pytest.raises(ConversionError, match=r"model.json would share the weights"):
        export_paddle(stored.perturb(load(files, "ProgramDesc"), np.random.default_rng(0)), tmp_path / "model")
    assert (tmp_path / "model.pdiparams").read_bytes() == weights


@slow
@pytest.mark.parametrize("kind", ["linear", "frozen per channel"])
def test_a_quantised_source_keeps_its_own_operators(paddle, rng, tmp_path, kind):
    source, x = after_training(paddle, rng, kind, tmp_path / "int8"), normal(rng, 2, 3, 4, 5)
    model = stored.perturb(load_model(source), rng)
    assert kinds(assert_exports(paddle, model, x, tmp_path / "tuned")) == kinds(source)
    model.fc_0 = randomize_flax(nnx.Linear(48, 9, rngs=RNGS), rng)
    if kind == "linear":
        assert_exports(paddle, model, x, tmp_path / "new")
    else:
        with pytest.raises(ConversionError, match="multiplies by its weight in integers"):
            export_paddle(model, tmp_path / "new")


@slow
def test_the_layers_of_a_tagger_change_their_width_together(paddle, rng, tmp_path):
    nn = paddle.nn

    class Tagger(nn.Layer):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.conv = (
                nn.Embedding(9, 4),
                nn.LayerNorm(4),
                nn.Conv1D(4, 5, 3, data_format="NLC"),
            )
            self.gru, self.fc = nn.GRU(5, 6), nn.Linear(6, 3)

        def forward(self, ids):
            return self.fc(self.gru(self.conv(self.norm(self.embed(ids))))[0])

    paddle.jit.save(Tagger(), str(tmp_path / "source/model"), [paddle.static.InputSpec([None, None], "int64")])
    model, ids = load_model(tmp_path / "source"), rng.integers(20, size=(2, 8))
    new_layers = {
        nnx.Embed: nnx.Embed(20, 7, rngs=RNGS),
        nnx.LayerNorm: nnx.LayerNorm(7, rngs=RNGS),
        nnx.Conv: nnx.Conv(7, 2, (4,), padding="VALID", rngs=RNGS),
        fusedops.GRU: fusedops.GRU(2, 6, batch_first=False, rngs=RNGS),
    }
    for kind, layer in new_layers.items():
        (name,) = (name for name, old in vars(model).items() if isinstance(old, kind))
        setattr(model, name, randomize_flax(layer, rng))
    assert_close(run(load_model(assert_exports(paddle, model, ids, tmp_path / "float")), ids), run(model, ids))
    assert_exports(paddle, quantize(model, [ids], round_results=True), ids, tmp_path / "int8")


@slow
def test_adapters_are_merged(paddle, rng, files, tmp_path):
    add_lora(model := load(files, "PIR"), rank=2, targets=["fc"], rngs=RNGS)
    assert_exports(paddle, randomize_flax(model, rng), normal(rng, 2, 3, 6, 7), tmp_path / "merged")


@pytest.mark.download
@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_released_recogniser_is_fine_tuned_for_a_new_dictionary(paddle, rng, tmp_path, dialect):
    source = released.rapidocr("models/ch_PP-OCRv4_rec_infer/inference.pdmodel")
    shutil.copy(source.with_suffix(".pdiparams.info"), tmp_path)
    source = as_pir(paddle, source, tmp_path) if dialect == "PIR" else source
    model = load_model(source, outputs="head.ctc_head.fc")
    model.head.ctc_head.fc = nnx.Linear(120, 11, rngs=RNGS)
    optimizer = nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, images, labels):
        def loss(model):
            logits = model(images)
            return optax.ctc_loss(logits, np.zeros(logits.shape[:2]), labels, np.zeros(labels.shape)).mean()

        optimizer.update(model, nnx.grad(loss)(model))

    step(model, optimizer, normal(rng, 2, 3, 48, 64), rng.integers(1, 11, (2, 3)))
    x = rng.uniform(-1, 1, (3, 3, 48, 168)).astype(np.float32)
    path = export_paddle(model, tmp_path / "digits/inference", source_outputs=True)
    expected = nnx.softmax(run(model, x))
    assert_close(predict(paddle, path, x), expected, 1e-4)

    # With the optimisations that the predictor makes by default, which read the declared shapes.
    predictor = paddle.inference.create_predictor(
        paddle.inference.Config(str(path), str(path.with_suffix(".pdiparams")))
    )
    assert_close(predictor.run([paddle.to_tensor(x)])[0].numpy(), expected, 1e-4)
