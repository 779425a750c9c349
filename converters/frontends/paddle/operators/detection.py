"""The operators of detectors: boxes, regions, suppression and deformable convolution."""

import math
from collections.abc import Sequence

import numpy as np

from converters.common.errors import ConversionError
from converters.frontends.paddle.rules import rule
from converters.frontends.paddle.values import Emitter, Sequences, Value
from converters.graph.nodes import Argument
from converters.ops.arguments import choose


def _require_rectangles(boxes: Value) -> None:
    if boxes.shape[-1] not in (4, None):
        raise ConversionError(f"a box must have 4 coordinates, but has {boxes.shape[-1]}; polygons are not supported")


def _end_to_end(b: Emitter, rows: Value, counts: Value | None) -> tuple[Argument, Argument]:
    """The rows of all images, and how many each has. Paddle 1.x says that with a LoD tensor."""
    if rows.lengths is not None:
        return b.emit("ragged.real_rows", rows), counts or rows.lengths
    if counts is None:
        raise ConversionError("it needs either the number of boxes in each image, or a LoD tensor of boxes")
    return rows, counts


def _as_sequences(b: Emitter, rows: Argument, counts: Argument) -> Sequences:
    return Sequences(b.emit("ragged.split", rows, counts))


@rule("multiclass_nms3", outputs="Out Index NmsRoisNum")
def multiclass_nms(
    b: Emitter, bboxes: Value | Sequences, scores: Value | Sequences, rois_num: Value | None = None, *,
    score_threshold: float, nms_top_k: int, keep_top_k: int, nms_threshold: float = 0.3, normalized: bool = True,
    nms_eta: float = 1.0, background_label: int = 0,
) -> tuple[Argument, Argument, Argument]:  # fmt: skip
    _require_rectangles(bboxes)
    operands: tuple[Argument, ...] = bboxes, scores, None
    if scores.rank == 2:
        boxes, counts = _end_to_end(b, bboxes, rois_num)
        operands = boxes, _end_to_end(b, scores, Value(counts))[0], counts
    return b.emit(
        "detection.multiclass_nms", *operands, into=3, score_threshold=score_threshold, nms_top_k=nms_top_k,
        keep_top_k=keep_top_k, nms_threshold=nms_threshold, eta=nms_eta, background=background_label,
        in_pixels=not normalized,
    )  # fmt: skip


@rule("multiclass_nms multiclass_nms2", "", outputs="Out Index")
def multiclass_nms_as_sequences(
    b: Emitter, bboxes: Value | Sequences, scores: Value | Sequences, *, score_threshold: float, nms_top_k: int,
    keep_top_k: int, nms_threshold: float = 0.3, normalized: bool = True, nms_eta: float = 1.0,
    background_label: int = 0,
) -> tuple[Sequences, Sequences]:  # fmt: skip
    """The first two versions give a LoD tensor, with a sequence for each image."""
    rows, indices, counts = multiclass_nms(
        b, bboxes, scores, score_threshold=score_threshold, nms_top_k=nms_top_k, keep_top_k=keep_top_k,
        nms_threshold=nms_threshold, normalized=normalized, nms_eta=nms_eta, background_label=background_label,
    )  # fmt: skip
    return _as_sequences(b, rows, counts), _as_sequences(b, indices, counts)


@rule("matrix_nms", outputs="Out Index RoisNum")
def matrix_nms(
    b: Emitter, bboxes: Value, scores: Value, *, score_threshold: float, nms_top_k: int, keep_top_k: int,
    post_threshold: float = 0.0, use_gaussian: bool = False, gaussian_sigma: float = 2.0, background_label: int = 0,
    normalized: bool = True,
) -> Argument:  # fmt: skip
    _require_rectangles(bboxes)
    return b.emit(
        "detection.matrix_nms", bboxes, scores, into=3, score_threshold=score_threshold, post_threshold=post_threshold,
        nms_top_k=nms_top_k, keep_top_k=keep_top_k, sigma=gaussian_sigma if use_gaussian else None,
        background=background_label, in_pixels=not normalized,
    )  # fmt: skip


@rule("nms", outputs="KeepBoxesIdxs", iou_threshold="threshold")
def nms(b: Emitter, boxes: Value, *, threshold: float = 1.0) -> Argument:
    """The boxes come best first, so equal scores keep their order. Paddle compares in single precision."""
    return b.emit("torchvision.nms", boxes, b.zeros([b.size(boxes, 0)]), float(np.float32(threshold)))


@rule("generate_proposals_v2", "generate_proposals", outputs="RpnRois RpnRoiProbs RpnRoisNum")
def generate_proposals(
    b: Emitter, scores: Value, bbox_deltas: Value, im_shape: Value, anchors: Value, variances: Value, *,
    pre_nms_top_n: int, post_nms_top_n: int, nms_thresh: float, min_size: float, eta: float = 1.0,
    pixel_offset: bool = True,
) -> Argument:  # fmt: skip
    return b.emit(
        "detection.proposals", scores, bbox_deltas, im_shape, anchors, variances, into=3, top_k_before=pre_nms_top_n,
        top_k_after=post_nms_top_n, threshold=nms_thresh, eta=eta, min_size=min_size, in_pixels=pixel_offset,
    )  # fmt: skip


@rule("generate_proposals", "", outputs="RpnRois RpnRoiProbs RpnRoisNum")
def generate_proposals_as_sequences(
    b: Emitter, scores: Value, bbox_deltas: Value, im_info: Value, anchors: Value, variances: Value, *,
    pre_nms_top_n: int, post_nms_top_n: int, nms_thresh: float, min_size: float, eta: float = 1.0,
) -> tuple[Sequences, Sequences, Argument]:  # fmt: skip
    boxes, chances, counts = generate_proposals(
        b, scores, bbox_deltas, im_info, anchors, variances, pre_nms_top_n=pre_nms_top_n, post_nms_top_n=post_nms_top_n,
        nms_thresh=nms_thresh, min_size=min_size, eta=eta,
    )  # fmt: skip
    return _as_sequences(b, boxes, counts), _as_sequences(b, chances, counts), counts


@rule("distribute_fpn_proposals", outputs="MultiFpnRois MultiLevelRoIsNum RestoreIndex")
def distribute_proposals(
    b: Emitter, fpn_rois: Value | Sequences, rois_num: Value | None = None, *, min_level: int, max_level: int,
    refer_level: int, refer_scale: int, pixel_offset: bool = True,
) -> tuple[list[Argument], list[Argument], Argument]:  # fmt: skip
    levels = list(range(min_level, max_level + 1))
    boxes, counts, places = b.emit(
        "detection.by_level", *_end_to_end(b, fpn_rois, rois_num), into=3, levels=levels, reference_level=refer_level,
        reference_side=refer_scale, in_pixels=pixel_offset,
    )  # fmt: skip
    boxes, counts = b.identity(boxes, into=len(levels)), b.identity(counts, into=len(levels))
    if fpn_rois.lengths is not None:
        boxes = [_as_sequences(b, *level) for level in zip(boxes, counts, strict=True)]
    return boxes, counts, places


@rule("collect_fpn_proposals", "", outputs="FpnRois")
def collect_proposals(
    b: Emitter, multi_level_rois: list[Sequences], multi_level_scores: list[Sequences], *, post_nms_top_n: int
) -> Sequences:
    boxes, scores = ([b.emit("ragged.real_rows", x) for x in xs] for xs in (multi_level_rois, multi_level_scores))
    counts = [level.lengths for level in multi_level_rois]
    return _as_sequences(b, *b.emit("detection.best_of_levels", boxes, scores, counts, post_nms_top_n, into=2))


def _with_image_index(b: Emitter, boxes: Value, counts: Value | None) -> Argument:
    return b.emit("detection.with_image_index", *_end_to_end(b, boxes, counts))


@rule("roi_pool", ROIs="boxes", RoisNum="boxes_num")
def roi_pool(
    b: Emitter, x: Value, boxes: Value | Sequences, boxes_num: Value | None = None, *, pooled_height: int = 1,
    pooled_width: int = 1, spatial_scale: float = 1.0,
) -> Argument:  # fmt: skip
    regions = _with_image_index(b, boxes, boxes_num)
    return b.getitem(b.emit("torchvision.roi_pool", x, regions, spatial_scale, pooled_height, pooled_width), 0)


@rule("roi_align", ROIs="boxes", RoisNum="boxes_num")
def roi_align(
    b: Emitter, x: Value, boxes: Value | Sequences, boxes_num: Value | None = None, *, pooled_height: int = 1,
    pooled_width: int = 1, spatial_scale: float = 1.0, sampling_ratio: int = -1, aligned: bool = False,
) -> Argument:  # fmt: skip
    options = spatial_scale, pooled_height, pooled_width, sampling_ratio, aligned
    return b.emit("torchvision.roi_align", x, _with_image_index(b, boxes, boxes_num), *options)


@rule("yolo_box", outputs="Boxes Scores")
def yolo_box(
    b: Emitter, x: Value, img_size: Value, *, anchors: list[int], class_num: int, conf_thresh: float = 0.01,
    downsample_ratio: int = 32, clip_bbox: bool = True, scale_x_y: float = 1.0, iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> Argument:  # fmt: skip
    """The number of classes follows from the channels of `x`, so the head can be replaced by one for other classes."""
    return b.emit(
        "detection.yolo_box", x, img_size, into=2, anchors=anchors, threshold=conf_thresh, stride=downsample_ratio,
        clip=clip_bbox, center_scale=scale_x_y, iou_weight=iou_aware_factor if iou_aware else None,
    )  # fmt: skip


def _aspect_ratios(given: Sequence[float], flip: bool) -> list[float]:
    """Those other than 1, each once."""
    ratios = [1.0]
    for ratio in given:
        if all(abs(ratio - other) >= 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    return ratios[1:]


@rule("prior_box", outputs="Boxes Variances")
def prior_box(
    b: Emitter, x: Value, image: Value, *, min_sizes: list[float], variances: list[float],
    max_sizes: Sequence[float] = (), aspect_ratios: Sequence[float] = (), flip: bool = True, clip: bool = True,
    step_w: float = 0.0, step_h: float = 0.0, offset: float = 0.5, min_max_aspect_ratios_order: bool = False,
) -> tuple[Argument, Argument]:  # fmt: skip
    sides = []
    for index, size in enumerate(min_sizes):
        oblongs = [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in _aspect_ratios(aspect_ratios, flip)]
        larger = [(math.sqrt(size * max_sizes[index]),) * 2] if max_sizes else []
        sides += [(size, size), *(larger + oblongs if min_max_aspect_ratios_order else oblongs + larger)]
    grid, pixels = ([b.size(each, 3), b.size(each, 2)] for each in (x, image))
    boxes = b.emit("detection.prior_boxes", grid, pixels, sides, [step_w, step_h], offset)
    if clip:
        boxes = b.clamp(boxes, 0.0, 1.0)
    return boxes, b.expand_as(b.tensor(variances, "float32"), boxes)


@rule("anchor_generator", outputs="Anchors Variances")
def anchor_generator(
    b: Emitter, x: Value, *, anchor_sizes: list[float], aspect_ratios: list[float], variances: list[float],
    stride: list[float], offset: float = 0.5,
) -> tuple[Argument, Argument]:  # fmt: skip
    """Faster R-CNN's anchors are in pixels. Each is a cell, reshaped to a ratio in whole pixels and then scaled."""
    sides = []
    for ratio in aspect_ratios:
        width = math.floor(math.sqrt(stride[0] * stride[1] / ratio) + 0.5)
        height = math.floor(width * ratio + 0.5)
        sides += [(size / stride[0] * width - 1, size / stride[1] * height - 1) for size in anchor_sizes]
    grid = [b.size(x, 3), b.size(x, 2)]
    boxes = b.sub(b.emit("detection.prior_boxes", grid, [1, 1], sides, stride, offset), offset)
    return boxes, b.expand_as(b.tensor(variances, "float32"), boxes)


@rule("box_clip", "")
def box_clip(b: Emitter, x: Value | Sequences, im_info: Value) -> Argument:
    if x.lengths is None:
        return b.emit("detection.clip_boxes", x, im_info)
    clipped = b.emit("detection.clip_boxes", b.emit("ragged.pad", x, 0, None), im_info)
    return Sequences(b.emit("ragged.unpad", clipped, x.lengths), lengths=x.lengths)


@rule("box_coder", outputs="OutputBox", rows="target_box prior_box")
def box_coder(
    b: Emitter, prior_box: Value, prior_box_var: Value | None, target_box: Value, *,
    code_type: str = "encode_center_size", box_normalized: bool = True, axis: int = 0, variance: Sequence[float] = (),
) -> Argument:  # fmt: skip
    """The priors are the same along that axis of the targets. Only training programs encode."""
    choose("code_type", code_type.lower(), {"decode_center_size": None})
    deltas: Argument = target_box
    if prior_box_var is not None:
        deltas = b.mul(deltas, b.unsqueeze(prior_box_var, axis))
    elif variance:
        deltas = b.mul(deltas, b.tensor(list(variance), target_box.dtype))
    return b.emit("detection.decode_boxes", deltas, b.unsqueeze(prior_box, axis), not box_normalized)


@rule("deformable_conv deformable_conv_v1", "deformable_conv")
def deformable_conv(
    b: Emitter, x: Value, offset: Value, filter: Value, mask: Value | None = None, *, strides: list[int],
    paddings: list[int], dilations: list[int], deformable_groups: int = 1, groups: int = 1, im2col_step: int = 64,
) -> Argument:  # fmt: skip
    """`im2col_step` only says how many images Paddle's kernel takes at a time."""
    geometry = strides, paddings, dilations, groups, deformable_groups
    return b.emit("detection.deformable_conv", x, filter, offset, mask, *geometry, flat_at_border=True)
