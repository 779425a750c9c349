"""int8 and ONNX for live modules with nested arguments, and for models that were edited after their conversion."""

import collections
import copy

import jax
import numpy as np
import pytest
from flax import nnx
from parity import assert_close, normal, randomize

from converters import export_onnx, int8_scales, load_model, quantize, rounding_errors

torch = pytest.importorskip("torch")
nn = torch.nn
call = nnx.jit(lambda model, x: model(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = (
            nn.Conv2d(4, 4, 3, padding=1, bias=False),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
        )
        self.mix = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        y = self.mix(self.act(self.norm(self.conv(x))))
        y += x
        return y


class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, *, image):
        return {"image": image, "features": (self.conv(image),)}


class Rectifier(nn.Module):
    def forward(self, given, scale=None):
        return given["features"][0].relu()


class Net(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.stem, self.rectify, self.head = Stem(), Rectifier(), nn.Linear(4, 5)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        x = self.rectify(given=self.stem(image=x))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3)))


@pytest.fixture(scope="module")
def converted():
    rng = np.random.default_rng(0)
    source, x = randomize(Net(depth=3), rng).eval(), normal(rng, 2, 3, 7, 9)
    return source, load_model(source, x), x


@pytest.fixture(scope="module")
def edited(converted):
    """The same edits, made after the conversion and before it."""
    source, model, x = copy.deepcopy(converted[0]), nnx.clone(converted[1]), converted[2]
    for each in (source, model):
        del each.blocks[0]
        each.blocks[0], each.blocks[1] = each.blocks[1], each.blocks[0]
    source.blocks[1].act, model.blocks[1].act = nn.ReLU6(), jax.nn.relu6
    return source, model, x


def table(model, given=None):
    return {name: (scale.values, scale.unsigned) for name, scale in int8_scales(model, given).items()}


def test_a_result_is_followed_through_keywords_and_dicts(converted):
    _, model, x = converted
    rounded = quantize(model, [x], round_results=True)
    # Only a ReLU reads the first convolution, so that has the ReLU's range, and the next layer shares it.
    (of_result,) = rounded.stem.int8_ranges
    assert of_result[0] == 0
    assert_close(rounded.blocks[0].conv.input_range[...], of_result[...], 0)
    assert nnx.graphdef(rounded.blocks[1]) == nnx.graphdef(rounded.blocks[2])
    assert int8_scales(model, {"blocks.2.mix": 0.5, "x": 0.25})["stem"].values == 0.25


@pytest.mark.slow
def test_an_edited_model_is_quantised_as_if_its_source_had_been_edited(edited):
    source, model, x = edited
    ours, theirs = (quantize(each, [x], round_results=True) for each in (model, load_model(source, x)))
    assert_close(call(ours, x), call(theirs, x))
    assert_close(table(ours), table(theirs))
    assert int8_scales(ours)["blocks.1.act"].unsigned
    assert len(rounding_errors(ours, [x])) == 6


@pytest.mark.slow
def test_an_edited_model_is_written_as_onnx(edited, tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    source, model, x = edited
    export_onnx(model, tmp_path / "float.onnx", x, dynamic=False)
    (y,) = onnxruntime.InferenceSession(tmp_path / "float.onnx").run(None, {"x": x})
    assert_close(y, source(torch.tensor(x)).detach())

    export_onnx(quantize(model, [x], round_results=True), tmp_path / "int8.onnx", x, dynamic=False, check=True)
    kinds = collections.Counter(node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node)
    assert (kinds["Conv"], kinds["BatchNormalization"], kinds["Relu"], kinds["Clip"]) == (5, 0, 0, 0)
