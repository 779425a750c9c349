"""Detectors in training, and NMS on many random boxes, against the installed Paddle."""

import ast
import re

import numpy as np
import pytest
from flax import nnx
from paddle_checks import DATA, assert_matches, outputs_and_gradients, read_case, run
from paddle_writer import write
from parity import assert_close, normal, randomize

from converters import ConversionError, export_weights, load_model, save_model

paddle = pytest.importorskip("paddle")
nn, ops = paddle.nn, paddle.vision.ops
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:paddle")


class SecondStage(nn.Layer):
    def __init__(self):
        super().__init__()
        self.offsets, self.mask = nn.Conv2D(4, 24, (3, 2), padding=1), nn.Conv2D(4, 12, (3, 2), padding=1)
        self.deformable = ops.DeformConv2D(4, 6, (3, 2), padding=1, deformable_groups=2, groups=2)

    def forward(self, x, regions, counts):
        y = self.deformable(x, self.offsets(x), nn.functional.sigmoid(self.mask(x)))
        return ops.roi_align(y, regions, counts, (2, 3), 0.5), ops.roi_pool(y, regions, counts, (3, 2), 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("offsets_are_zero", [False, True])
def test_gradients_are_those_of_paddle(rng, tmp_path, offsets_are_zero):
    """Training starts from offsets of zero, where every tap lies on a kink of the interpolation."""
    from paddle_detection import COUNTS, REGIONS

    # For a region under one pixel wide, the gradient of Paddle's CPU kernel is not that of its own result.
    regions = REGIONS + np.float32([[0, 0, 2, 2]])
    source, inputs = randomize(SecondStage(), rng), (normal(rng, 2, 4, 7, 5) / 3, regions, COUNTS)
    if offsets_are_zero:
        for weight in source.offsets.parameters():
            weight.set_value(paddle.zeros_like(weight))
    model = load_model(source, *map(paddle.to_tensor, inputs))
    expected = source(*map(paddle.to_tensor, inputs))
    sum(y.square().sum() for y in expected).backward()

    outputs, gradients = outputs_and_gradients(model, *inputs)
    assert_matches(outputs, [y.numpy() for y in expected])
    nnx.update(model, gradients)  # so that they get the source's names and layouts
    assert_close(export_weights(model, "paddle"), {name: w.grad.numpy() for name, w in source.named_parameters()})


def test_suppression_of_random_boxes_with_ties(rng, tmp_path):
    """Whole pixels and coarse scores make equal overlaps, equal scores and boxes without any area."""
    from paddle_detection import multiclass_nms

    def build(boxes, scores):
        return [
            multiclass_nms(boxes, scores, nms_threshold=threshold, normalized=normalized, keep_top_k=keep)
            for threshold, normalized, keep in [(0.25, True, -1), (0.5, False, 20), (0.0, False, 7)]
        ]

    corners = rng.integers(0, 9, (25, 30, 2))
    boxes = np.concatenate([corners, corners + rng.integers(0, 6, corners.shape)], -1).astype(np.float32)
    scores = rng.integers(0, 9, (25, 3, 30)).astype(np.float32) / 8
    expected = write(build, [boxes, scores], tmp_path / "model")
    assert_matches(load_model(tmp_path / "model.json")(boxes, scores), expected, atol=0)


def test_the_error_under_jit_names_outputs_that_compile(tmp_path):
    from paddle_detection import BOXES, SCORES, multiclass_nms

    write(lambda boxes, scores: multiclass_nms(boxes * 2, scores / 2), [BOXES, SCORES], tmp_path / "model")
    with pytest.raises(ConversionError, match="To get its inputs") as refusal:
        run(load_model(tmp_path / "model.json"), BOXES, SCORES)
    names = ast.literal_eval(re.search(r"outputs=(\[.*\])", str(refusal.value))[1])
    assert_matches(run(load_model(tmp_path / "model.json", outputs=names), BOXES, SCORES), [BOXES * 2, SCORES / 2])


def test_polygons_are_refused_at_load(tmp_path):
    from paddle_detection import SCORES, multiclass_nms

    write(multiclass_nms, [np.ones((2, 23, 8), np.float32), SCORES * 0], tmp_path / "model")
    with pytest.raises(ConversionError, match="polygons are not supported"):
        load_model(tmp_path / "model.json")


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["sized-by-values/suppression_as_sequences", "programdesc/prior_boxes", "programdesc/yolo_box"]
)
def test_a_saved_detector_opens(tmp_path, case):
    path, inputs, expected = read_case(DATA / case)
    save_model(load_model(path), tmp_path / "saved")
    assert_matches(load_model(tmp_path / "saved")(*inputs), expected, rtol=1e-6)


def test_offsets_that_do_not_fit_the_rows():
    path, (*inputs, _), _ = read_case(DATA / "programdesc/new_offsets")
    with pytest.raises(ConversionError, match=r"12 rows cannot be cut into sequences with the lengths \[ ?1 +9\]"):
        load_model(path)(*inputs, np.array([0, 1, 10], np.int32))
