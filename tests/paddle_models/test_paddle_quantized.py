"""PaddleSlim's quantised programs, against Paddle."""

import collections

import jax
import numpy as np
import optax
import pytest
import released
from capturing import census
from flax import nnx
from paddle_writer import static
from parity import assert_close, normal, outputs_and_gradients, randomize, to_numpy

from converters import ConversionWarning, export_weights, int8_scales, load_model, quantize, read_checkpoint, save_model
from converters.formats import paddle_desc, paddle_model
from converters.graph.nodes import stem
from converters.model.runtime.executor import Frame, Run
from converters.model.runtime.handles import Handle

call = nnx.jit(lambda model, x: model(x))


def network(paddle, rng):
    nn = paddle.nn
    layers = nn.Conv2D(3, 4, 2), nn.BatchNorm2D(4), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 3 * 4, 6)
    return randomize(nn.Sequential(*layers), rng)


def trained_with_fake_quantisation(paddle, rng):
    source = network(paddle, rng)
    paddle.quantization.ImperativeQuantAware(weight_quantize_type="channel_wise_abs_max").quantize(source)
    source(paddle.to_tensor(normal(rng, 5, 3, 4, 5)))
    source.eval()
    return source


def after_training(paddle, rng, kind, prefix):
    """Writes a ProgramDesc through the passes of Paddle's post-training quantisation."""
    from paddle.static.quantization import PostTrainingQuantization

    with paddle.pir_utils.OldIrGuard(), static():
        x = paddle.static.data("x", [None, 3, 4, 5])
        y = paddle.static.nn.fc(paddle.static.nn.conv2d(x, 4, 2, act="relu"), 6)
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(paddle.static.default_startup_program())
        paddle.static.save_inference_model(str(prefix.with_name("float")), [x], [y], executor)
        calibration = PostTrainingQuantization(
            executor,
            str(prefix.parent),
            model_filename="float.pdmodel",
            params_filename="float.pdiparams",
            batch_generator=lambda: iter([[normal(rng, 5, 3, 4, 5)]]),
            data_loader=paddle.io.DataLoader(
                [[row] for row in normal(rng, 5, 3, 4, 5)], [x], paddle.CPUPlace(), False, batch_size=5
            ),
            algo="abs_max",
            quantizable_op_type=["conv2d", "mul"],
            weight_quantize_type="abs_max" if kind == "frozen per tensor" else "channel_wise_abs_max",
            onnx_format=kind == "linear",
        )
        calibration.quantize()
        calibration.save_quantized_model(str(prefix.parent), f"{prefix.name}.pdmodel", f"{prefix.name}.pdiparams")
    return prefix.with_suffix(".pdmodel")


def test_fake_quantisation_has_paddle_s_outputs_and_gradients(paddle, rng, tmp_path):
    source, x = trained_with_fake_quantisation(paddle, rng), 1.5 * normal(rng, 2, 3, 4, 5)
    given = paddle.to_tensor(x, stop_gradient=False)
    (source(given) * paddle.to_tensor(normal(np.random.default_rng(0), 2, 6))).sum().backward()
    expected = to_numpy(source(given))
    with paddle.pir_utils.DygraphOldIrGuard():
        paddle.jit.save(source, str(tmp_path / "model"), [paddle.static.InputSpec([None, 3, 4, 5])])
    program = tmp_path / "model.pdmodel"
    model = load_model(program)
    assert census(model)["Int8Conv"] == census(model)["Int8Linear"] == 1

    y, (by_weights, (by_input,)) = outputs_and_gradients(model, lambda model, x: model(x), [x])
    assert_close([y, by_input], [expected, to_numpy(given.grad)])
    table = int8_scales(model)
    nnx.update(model, by_weights)
    gradients = export_weights(model, "paddle")
    for weight in source.parameters():
        if weight.grad is not None:
            assert_close(gradients[weight.name], to_numpy(weight.grad), 1e-4)
    stored = 1 / source[0]._layer._fake_quant_input._scale.item()
    assert any(np.allclose(scale.values, stored) for scale in table.values())


@pytest.mark.parametrize(
    "kind", ["linear", "frozen per channel", pytest.param("frozen per tensor", marks=pytest.mark.slow)]
)
def test_integer_weights_become_floats_that_train_and_go_back(paddle, rng, tmp_path, kind):
    path, x = after_training(paddle, rng, kind, tmp_path / "int8"), normal(rng, 2, 3, 4, 5)
    save_model(load_model(path), tmp_path / "saved")
    model = load_model(tmp_path / "saved")
    assert_close(model.conv2d_0.bias[...], read_checkpoint(path)["conv2d_0.b_0"])  # the layer has the source's name
    assert census(model)["Int8Conv"] == census(model)["Int8Linear"] == 1
    y, (gradients, _) = outputs_and_gradients(model, lambda model, x: model(x), [x])
    assert_close(y, released.predict(paddle, path, path.with_suffix(".pdiparams"), x=x))
    assert [bool(np.any(gradient)) for gradient in jax.tree.leaves(gradients)] == [True] * 4
    np.testing.assert_equal(export_weights(model, "paddle"), dict(read_checkpoint(path)))

    floats, table = read_checkpoint(tmp_path / "float"), int8_scales(model)
    peaks = abs(floats["conv2d_0.w_0"]).max(None if kind == "frozen per tensor" else (1, 2, 3))
    assert_close(table["conv2d_0.w_0"].values, np.ravel(1 / peaks))
    assert "x" in table
    assert_close(call(quantize(model, [x]), x), y)  # its layers round already


@pytest.mark.parametrize(
    ("form", "bits"), [("fake", 4), ("linear", 8), pytest.param("live", 8, marks=pytest.mark.slow)]
)
def test_the_quantised_layers_of_paddle_3(paddle, rng, tmp_path, monkeypatch, form, bits):
    from paddle.quantization import QAT, QuantConfig, quanters

    # Without a zero point, Paddle fails to convert its own layer.
    monkeypatch.setattr(quanters.abs_max.FakeQuanterWithAbsMaxObserverLayer, "zero_points", lambda self: 0.0)
    quanter = quanters.FakeQuanterWithAbsMaxObserver(bit_length=bits)
    training = QAT(QuantConfig(activation=quanter, weight=quanter))
    source, x = training.quantize(network(paddle, rng)), 1.5 * normal(rng, 2, 3, 4, 5)
    source(paddle.to_tensor(normal(rng, 5, 3, 4, 5)))
    source = training.convert(source) if form == "linear" else source
    source.eval()
    expected = to_numpy(source(paddle.to_tensor(x)))
    if form == "live":
        with pytest.warns(ConversionWarning, match="updates this quantisation range in training"):
            model = load_model(source, x)
    else:
        paddle.jit.save(source, str(tmp_path / "model"), [paddle.static.InputSpec(x.shape)])
        model = load_model(tmp_path)
    # A live layer holds its ranges beside its weights, which stay where they are.
    assert census(model)["Int8Conv"] == census(model)["Int8Linear"] == (form != "live")
    y, (gradients, _) = outputs_and_gradients(model, lambda model, x: model(x), [x])
    assert_close(y, expected)
    assert [bool(np.any(gradient)) for gradient in jax.tree.leaves(gradients)] == [True] * 6


@pytest.mark.download
def test_the_released_detector_agrees_at_each_layer_and_trains(paddle, rng, tmp_path):
    """One value that falls to the other side of a tie moves all later ones, so each layer gets Paddle's own input."""
    path = released.CACHE / "ch_PP-OCRv3_det_slim_infer/inference.pdmodel"
    if not path.exists():
        pytest.skip(f"unpack PaddleOCR's ch_PP-OCRv3_det_slim_infer.tar in {released.CACHE}")
    model, program = load_model(path), paddle_model.read_program(paddle_model.Files(path))
    x = rng.uniform(-2, 2, (1, 3, 64, 96)).astype(np.float32)
    roundings = [op for op in program.operations if "moving_average" in op.type]
    assert len(roundings) == census(model)["Int8Conv"] == 72
    # What is rounded is compared, and so is the result, unless a second rounding overwrites it.
    writes = collections.Counter(op.outputs["Out"] for op in roundings)
    peaks = {op.inputs["X"][0]: op.inputs["InScale"][0] for op in roundings[1:]}
    peaks |= {op.outputs["Out"][0]: op.inputs["InScale"][0] for op in roundings if writes[op.outputs["Out"]] == 1}

    (tmp_path / "inner.pdmodel").write_bytes(paddle_desc.with_fetches(path.read_bytes(), list(peaks)))
    output, *inner = released.predict(paddle, tmp_path / "inner.pdmodel", path.with_suffix(".pdiparams"), x=x)
    theirs, errors = dict(zip(peaks, inner, strict=True)), {}

    class Corrected(Frame):
        def bind(self, target, value):
            if isinstance(target, str) and (name := stem(target)) in theirs:
                step = program.weights[peaks[name]].item() / 127
                errors[name] = abs(value.read() - theirs[name]).max() / step
                value = Handle(jax.numpy.asarray(theirs[name]))
            super().bind(target, value)

    def run(model):
        return Corrected(Run(model, ""), model).call("forward", Handle(x)).read(), errors

    y, steps_apart = nnx.jit(run)(model)
    assert steps_apart.keys() == peaks.keys()
    assert max(steps_apart.values()) <= 1.001
    assert_close(y, output, 1e-4)

    def loss(model):
        return -jax.numpy.log(model(x) + 1e-6).mean()

    optimizer, step = nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param), nnx.jit(nnx.value_and_grad(loss))
    before, gradients = step(model)
    optimizer.update(model, gradients)
    assert step(model)[0] < before
