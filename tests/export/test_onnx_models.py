"""Whole models in onnxruntime, against their source frameworks, at other sizes than the example's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stored
from capturing import convert, expected
from flax import nnx
from parity import DATA, assert_close, normal, randomize, randomize_flax

import converters
import fusedops
from converters import ConversionError, ConversionWarning, export_onnx, load_model
from converters.common.trees import follow
from fusedops.kernels.boundaries import is_exporting

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnx_ir")

from onnx_files import Exported, Function  # noqa: E402

slow = pytest.mark.slow

PROGRAMS = ("files/*jit*", "files/*fluid_[bc]*", "files/*script", "files/*pt2")


@pytest.fixture
def zoo(torch):
    import zoo

    return zoo


@pytest.mark.parametrize("form", ["traced", pytest.param("scripted", marks=slow), pytest.param("live", marks=slow)])
def test_a_convolutional_model_with_a_new_head(torch, zoo, rng, form):
    source, x = randomize(zoo.ConvNet(dropout=0.5), rng).eval(), normal(rng, 2, 3, 16, 12)
    model = convert(source, [x], form)
    source.fc = randomize(torch.nn.Linear(12, 7), rng)
    model.fc = nnx.Linear(12, 7, rngs=nnx.Rngs(0))
    model.fc.kernel[...], model.fc.bias[...] = source.fc.weight.numpy(force=True).T, source.fc.bias.numpy(force=True)
    model.train()

    file, other = Exported(model, x), normal(rng, 3, 3, 21, 18)
    assert_close(file(other), expected(source, other), 1e-4)
    assert file.dynamic_axes() == [[0, 2, 3]]
    assert (file.operators["Conv"], file.operators["ConvTranspose"], file.operators["BatchNormalization"]) == (3, 1, 0)
    assert not model.deterministic  # the export ran a copy


def test_no_transposes_lie_between_convolutions(rng):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first, self.norm = nnx.Conv(3, 4, (3, 3), strides=2, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
            self.second = nnx.Conv(4, 4, (3, 2), feature_group_count=2, rngs=rngs)
            self.gate, self.last = nnx.Conv(4, 4, (1, 1), rngs=rngs), nnx.Conv(8, 5, (1, 1), rngs=rngs)

        def __call__(self, image):
            x = nnx.max_pool(nnx.relu(self.norm(self.first(image))), (2, 2))
            y = x + self.second(x) * nnx.sigmoid(self.gate(x.mean((1, 2), keepdims=True)))
            return self.last(jnp.concatenate([x, y], -1)).mean((1, 2))

    model = stored.perturb(Net(nnx.Rngs(0)), rng)
    model.eval()
    file, other = Exported(model, normal(rng, 2, 8, 10, 3)), normal(rng, 1, 11, 7, 3)
    assert_close(file(other), [nnx.jit(Net.__call__)(model, other)], 1e-5)
    assert (file.operators["Transpose"], file.operators["Conv"], file.opset) == (1, 4, 14)  # of the input alone


def cases(*patterns):
    folders = [folder for pattern in patterns for folder in sorted(DATA.glob(pattern))]
    quick = ("paddle3_jit_transformer", "mha_key_padding")
    return [pytest.param(f, id=f.name, marks=[] if f.name in quick else slow) for f in folders]


def read_case(folder):
    """The model, its inputs and what the framework made of them."""
    arrays = np.load(folder / "io.npz")
    path, inputs = stored.read(str(folder.relative_to(DATA)))
    outputs = [arrays[name] for name in sorted(arrays) if name.startswith("out.") and not name.endswith(".lod")]
    return load_model(path if path.exists() else folder), inputs, outputs


def as_rows(file, results):
    """A `Ragged` comes back as its padded values and their lengths. Paddle has only the real rows."""
    by_name = dict(zip(file.outputs, results, strict=True))
    return [
        fusedops.Ragged(y, by_name[f"{name}_lengths"]).to_lod()[0] if f"{name}_lengths" in by_name else y
        for name, y in by_name.items()
        if not name.endswith("_lengths")
    ]


@pytest.mark.parametrize(
    "folder",
    cases(
        "files/*jit*",
        "files/*fluid_[bc]*",
        "files/*script",
        "files/*pt2",
        "pnnx/*",
        "fused-rnn/*",
        "mmdnn/match_conv_topk",
    ),
)
def test_stored_cases(folder):
    model, inputs, outputs = read_case(folder)
    file = Exported(model, *inputs)
    assert_close(as_rows(file, file(*inputs)), outputs, 1e-4)


def test_recurrent_layers_are_onnx_s_own_and_ids_are_int64(torch, zoo, rng):
    source, ids = randomize(zoo.Tagger(), rng).eval(), rng.integers(0, 11, (2, 5))
    file, other = Exported(convert(source, [ids], "traced"), jnp.asarray(ids)), rng.integers(0, 11, (3, 7))
    assert_close(file(other), expected(source, other), 1e-5)
    assert [(x.name, x.type) for x in file.inputs.values()] == [("ids", "tensor(int64)")]
    assert list(file.outputs) == ["output_0", "output_1", "output_2"]
    assert {"LSTM", "GRU", "RNN", "LayerNormalization"} <= file.operators.keys()
    assert (file.opset, file.operators["Loop"]) == (17, 0)


@pytest.mark.parametrize("max_opset", [None, pytest.param(17, marks=slow), 14])
def test_attention_is_one_kernel_unless_the_runtime_is_too_old(torch, zoo, rng, max_opset):
    source = randomize(zoo.HandWritten(fused=True), rng).eval()
    example = normal(rng, 2, 5, 12), np.zeros((2, 1, 1, 5), np.float32)
    file = Exported(convert(source, example, "traced"), *example, max_opset=max_opset)

    x, mask = normal(rng, 4, 7, 12), normal(rng, 4, 1, 1, 7)
    mask[1, ..., 3:] = mask[2] = -np.inf  # the third sequence sees no key at all
    assert_close(file(x, mask), expected(source, x, mask), 1e-5)
    assert (file.opset, file.kernels["Attention"]) == ((23, 1) if max_opset is None else (14, 0))
    assert file.inputs["mask"].shape == ["x_dim0", 1, 1, "x_dim1"]


@slow
@pytest.mark.parametrize("max_opset", [None, 14])
@pytest.mark.parametrize("options", [{"is_causal": True}, {"window": (2, 1)}, {"soft_cap": 1.5}], ids=str)
def test_the_forms_of_attention(rng, options, max_opset):
    from fusedops.kernels.attention import attention
    from fusedops.kernels.scores import Masks, Scoring

    first, last = options.get("window", (None, 0 if "is_causal" in options else None))
    scoring = Scoring(first and -first, last, options.get("soft_cap"))
    model = Function(lambda query, key, value: attention(query, key, value, Masks(), scoring)[0])

    def inputs(batch, length):
        return normal(rng, batch, length, 6, 8), normal(rng, batch, length, 3, 8), normal(rng, batch, length, 3, 4)

    other = inputs(1, 9)
    assert_close(Exported(model, *inputs(2, 5), max_opset=max_opset, strict=False)(*other), [model(*other)], 1e-5)


@pytest.mark.parametrize("max_opset", [None, 14])
def test_attention_within_segments(rng, max_opset):
    from fusedops import dot_product_attention

    model = Function(lambda x, ids: dot_product_attention(x, x, x, segment_ids=ids, is_causal=True))
    example, other = ((normal(rng, *shape, 6, 8), rng.integers(3, size=shape)) for shape in ((2, 5), (3, 9)))
    assert_close(Exported(model, *example, max_opset=max_opset, strict=False)(*other), [model(*other)], 1e-5)


def test_names_order_and_dtypes_follow_the_call(rng):
    class Model(nnx.Module):
        def __call__(self, ids, extras, scale=1.0, *, keep=None):
            scores = scale * extras["image"].sum(1) * keep
            return {"scores": scores.astype(jnp.float16), "best": (ids.argmax(1), ids.astype(jnp.int32)), "ids": ids}

    ids, image, keep = rng.integers(0, 9, (2, 5)), rng.integers(0, 255, (2, 3), np.uint8), np.array([True, False])
    file = Exported(Model(), example_kwargs={"keep": keep, "scale": 0.5, "extras": {"image": image}, "ids": ids})
    assert {name: x.type[7:-1] for name, x in file.inputs.items()} == {
        "ids": "int64", "extras.image": "uint8", "keep": "bool"
    }  # fmt: skip
    assert list(file.inputs) == ["ids", "extras.image", "keep"]
    assert [(name, y.type[7:-1]) for name, y in file.outputs.items()] == [
        ("scores", "float16"), ("best.0", "int64"), ("best.1", "int32"), ("ids_out", "int64")
    ]  # fmt: skip
    assert_close(file(ids, image, keep), [0.5 * image.sum(1) * keep, ids.argmax(1), ids, ids])


def test_a_paddle_program_keeps_its_names_and_a_ragged_is_two_inputs(rng):
    folder = DATA / "files/paddle1_fluid_bigru"
    model, (words,), _ = read_case(folder)
    file = Exported(model, words)
    assert [(x.name, x.type) for x in file.inputs.values()] == [
        ("words", "tensor(int64)"), ("words_lengths", "tensor(int32)")
    ]  # fmt: skip
    assert list(file.outputs) == ["save_infer_model/scale_0.tmp_1", "save_infer_model/scale_0.tmp_1_lengths"]
    assert file.operators["GRU"] >= 2

    other = fusedops.Ragged(rng.integers(0, 5, (4, 9, 1)), [9, 0, 1, 4])
    assert_close(as_rows(file, file(other)), [nnx.jit(type(model).__call__)(model, other).to_lod()[0]], 1e-5)


@slow
def test_mmdnn_with_a_new_head(rng):
    model, example, _ = read_case(DATA / "mmdnn/model")
    name, last = [(name, layer) for name, layer in nnx.iter_modules(model) if isinstance(layer, nnx.Linear)][-1]
    setattr(follow(model, name[:-1]), name[-1], nnx.Linear(last.in_features, 3, rngs=nnx.Rngs(0)))
    lengths = np.repeat([[3, 1, 2], [17, 0, 9], [2, 20, 5]], 2, 0)
    other = [fusedops.Ragged(rng.integers(0, 9, (3, max(counts), 1)), counts) for counts in lengths]
    assert_close(Exported(model, *example)(*other), nnx.jit(type(model).__call__)(model, *other), 1e-4)


def test_sizes_that_must_be_multiples(rng):
    def halve_twice_and_add_back(x):
        return x + x[:, ::4].repeat(4, 1)

    file, other = Exported(Function(halve_twice_and_add_back), normal(rng, 3, 32)), normal(rng, 2, 12)
    assert file.inputs["x"].shape == ["x_dim0", "4*x_dim1"]
    assert_close(file(other), [halve_twice_and_add_back(other)])


def test_sizes_that_a_model_has_written_in_stay_fixed(rng):
    assert Exported(Function(lambda x: x.reshape(6, x.shape[2])), normal(rng, 2, 3, 4)).dynamic_axes() == [[2]]
    assert Exported(Function(jnp.tanh), normal(rng, 2, 3), dynamic=False).dynamic_axes() == [[]]


def test_a_branch_on_a_size_is_warned_of(rng):
    with pytest.warns(ConversionWarning, match="correct only for sizes with `x_dim1 >= 5`"):
        Exported(Function(lambda x: x.sum(1) if x.shape[1] > 4 else x.max(1)), normal(rng, 2, 6), strict=False)
    with pytest.warns(ConversionWarning, match="Axis 0 of `x` is fixed at 2"):
        file = Exported(Function(lambda x: jnp.stack(list(x))), normal(rng, 2, 6), strict=False)
    assert file.dynamic_axes() == [[1]]


@pytest.mark.parametrize("form", ["traced", pytest.param("scripted", marks=slow), pytest.param("exported", marks=slow)])
def test_a_model_s_arithmetic_on_sizes(torch, rng, form):
    class Sizes(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.randn(16, 4))

        def forward(self, x):
            batch, length, _ = x.shape
            y = (x + self.table[:length]) * torch.arange(length).unsqueeze(1) / length
            return y.reshape(batch * length, -1), y[:, -1], y[:, length // 2 :], torch.ones(batch, length + 1).cumsum(1)

    source, x, other = Sizes(), normal(rng, 2, 6, 4), normal(rng, 3, 11, 4)
    assert_close(Exported(convert(source, [x], form), x)(other), expected(source, other), 1e-5)


def test_a_loop_and_a_branch_of_a_script(torch, rng):
    class Control(torch.nn.Module):
        def forward(self, x):
            state = torch.zeros(x.size(0), 3)
            for step in range(x.size(1)):
                state = (state + x[:, step]).tanh()
            while bool(state.abs().max() < 10):
                state = state * 2
            if bool(x.sum() > 0):
                state = state + 1
            return state

    source, x = Control(), normal(rng, 2, 6, 3)
    file = Exported(convert(source, [x], "scripted"), x)
    for other in (normal(rng, 3, 4, 3) + 1, normal(rng, 1, 9, 3) - 1):
        assert_close(file(other), expected(source, other), 1e-5)


def test_a_converted_model_with_adapters_inside_a_module(torch, rng):
    source, x = randomize(torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.GELU()), rng), normal(rng, 2, 16)
    backbone = convert(source, [x], "traced")
    converters.add_lora(backbone, rank=2, targets=["0"], rngs=nnx.Rngs(0))
    model = randomize_flax(nnx.Sequential(backbone, nnx.LayerNorm(24, rngs=nnx.Rngs(0))), rng)
    file, other = Exported(model, x), normal(rng, 5, 16)
    assert_close(file(other), [model(other)], 1e-5)
    assert file.operators == {"MatMul": 1, "Add": 1, "Gelu": 1, "LayerNormalization": 1}


def test_large_weights_go_beside_the_file(rng, tmp_path, monkeypatch):
    monkeypatch.setattr("converters.export.onnx.whole_model.LARGEST_FILE", 10_000)
    model, x = nnx.Linear(64, 80, rngs=nnx.Rngs(0)), normal(rng, 2, 64)
    for _ in range(2):  # the second export replaces both files
        export_onnx(randomize_flax(model, rng), tmp_path / "model.onnx", x, check=True)
    assert {path.name: path.stat().st_size > 10_000 for path in tmp_path.iterdir()} == {
        "model.onnx": False, "model.onnx.data": True
    }  # fmt: skip
    assert_close(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"inputs": x}), [model(x)], 1e-5)


class Counter(nnx.Module):
    def __init__(self):
        self.total = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.total[...] += x.sum()
        return x + self.total[...]


def factorize(x):
    with jax.named_scope("head"):
        return jnp.linalg.cholesky(x @ x.T)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Function(factorize), {}, "`cholesky`, in `head`"),
        (Function(lambda x: x + jax.random.normal(jax.random.key(0), x.shape)), {}, "random numbers"),
        (Function(lambda x: x[x > 0]), {}, "runs under `jit`"),
        (Function(lambda x: x.at[jnp.array([0])].max(x[1:])), {"max_opset": 17}, "ScatterElements needs 18"),
        (Function(jnp.fft.fft), {}, "cannot be complex"),
        (Function(lambda x: None), {}, "returns no array"),
        (Counter(), {}, r"keeps state.*\['total'\]"),
        (Function(lambda x: -x if is_exporting() else x), {"check": True}, "`output` is off by"),
        (Function(jnp.tanh), {"max_opset": 13}, "at least 14"),
        (Function(jnp.tanh), {"lengths": True}, "without example inputs"),
        (jnp.tanh, {}, "takes a Flax NNX module"),
    ],
)
def test_a_refusal_names_the_cause_and_keeps_the_earlier_file(rng, tmp_path, model, options, message):
    (path := tmp_path / "model.onnx").write_bytes(b"earlier")
    with pytest.raises(ConversionError, match=message):
        export_onnx(model, path, normal(rng, 2, 3), **options)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_what_no_output_needs_is_not_refused(rng):
    assert Exported(Function(lambda x: (factorize(x), -x)[1]), normal(rng, 2, 3)).operators == {"Neg": 1}


@slow
@pytest.mark.parametrize("round_results", [True, False])
def test_a_quantised_model_runs_in_integers(torch, zoo, rng, round_results):
    nn = torch.nn
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), zoo.Block(16)
    source = randomize(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 7)), rng).eval()
    x, other = normal(rng, 4, 3, 10, 12), 1.5 * normal(rng, 5, 3, 14, 8)  # which goes beyond the ranges
    rounded = converters.quantize(convert(source, [x], "traced"), [x], round_results=round_results)
    simulated = nnx.jit(type(rounded).__call__)(rounded, other)

    file = Exported(rounded, x)
    assert_close(file(other), [simulated], 2e-3)
    assert np.abs(simulated - expected(source, other)[0]).max() > 2e-2  # so the float model would fail
    weights = [onnx.numpy_helper.to_array(tensor) for tensor in file.model.graph.initializer]
    assert [array.dtype for array in weights if array.size > 100] == [np.uint8] * 3
    if round_results:
        assert [file.kernels[op] for op in ("QLinearConv", "QLinearAdd", "QGemm", "Conv")] == [2, 1, 1, 0]


@slow
def test_a_quantised_model_with_recurrent_layers_and_signed_weights(torch, zoo, rng):
    source, ids = randomize(zoo.Tagger(), rng).eval(), rng.integers(0, 11, (2, 5))
    rounded = converters.quantize(convert(source, [ids], "traced"), [ids])
    file = Exported(rounded, ids, signed_weights=True)
    assert (
        sum(
            tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) == 3
            for tensor in file.model.graph.initializer
        )
        == 12
    )
    assert_close(Exported(rounded, ids)(ids), nnx.jit(type(rounded).__call__)(rounded, ids), 2e-3)
