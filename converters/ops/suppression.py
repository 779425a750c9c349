"""Non-maximum suppression. How many boxes survive depends on their values, so it runs on the host, outside `jit`.

A box is `(left, top, right, bottom)`. With `in_pixels`, its right and bottom edges are pixels that belong to it, so
each side is one longer. No result has a gradient, as in the sources.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from converters.common.errors import ConversionError
from converters.ops.arguments import concrete
from converters.ops.promotion import cast, integer, widened
from converters.ops.registry import operator

Overlap = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""The intersection over union of two arrays of boxes, which broadcast against each other."""

Detections = tuple[Float[Array, "kept 6"], Int[Array, "kept 1"], Int[Array, " batch"]]
"""Rows of a label, a score and a box; where each came from in the input; and how many belong to each image."""

_LARGEST_LOG_GROWTH = math.log(1000 / 16)


def on_host(x: Array, what: str = "Non-maximum suppression") -> np.ndarray:
    """The values of `x`, in at least single precision. They are known under `grad`, but not under `jit`."""
    return concrete(widened(x), what)


def area(boxes: np.ndarray, in_pixels: bool) -> np.ndarray:
    """A box that is turned inside out has none."""
    sides = boxes[..., 2:] - boxes[..., :2]
    return np.where((sides < 0).any(-1), 0, (sides + in_pixels).prod(-1))


def _shared_sides(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])


@np.errstate(all="ignore")
def _plain_overlap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Two boxes without any area do not overlap."""
    shared = np.maximum(_shared_sides(first, second), 0).prod(-1)
    return np.nan_to_num(shared / (area(first, False) + area(second, False) - shared))


@np.errstate(all="ignore")
def _paddle_overlap(first: np.ndarray, second: np.ndarray, in_pixels: bool) -> np.ndarray:
    """Two boxes without any area that touch give NaN, which suppresses the later one."""
    are_apart = ((second[..., :2] > first[..., 2:]) | (second[..., 2:] < first[..., :2])).any(-1)
    shared = (_shared_sides(first, second) + in_pixels).prod(-1)
    return np.where(are_apart, 0, shared / (area(first, in_pixels) + area(second, in_pixels) - shared))


def best_first(scores: np.ndarray, limit: int = -1) -> np.ndarray:
    """The indices of the `limit` highest scores, or of all if it is negative. Ties keep their order."""
    order = np.argsort(-scores, kind="stable")
    return order if limit < 0 else order[:limit]


def _survivors(
    boxes: np.ndarray, order: np.ndarray, overlap: Overlap, threshold: float, eta: float = 1.0
) -> Iterator[int]:
    """Goes through `order`, and keeps each box that overlaps no kept box by more than `threshold`.

    With `eta` below one, each kept box lowers the threshold by that factor, until it is at most a half.
    """
    worst = np.zeros(len(order), boxes.dtype)  # for each box that is left, its largest overlap with a kept one
    while len(order):
        best, order = order[0], order[1:]
        yield best
        if eta < 1 and threshold > 0.5:
            threshold *= eta
        worst = np.maximum(worst[1:], overlap(boxes[best], boxes[order]))
        survives = worst <= threshold
        order, worst = order[survives], worst[survives]


@operator("torchvision.nms")
def nms(dets: Float[Array, "boxes 4"], scores: Float[Array, " boxes"], iou_threshold: float) -> Int[Array, " kept"]:
    threshold = np.float64(iou_threshold)  # torchvision compares in double precision
    kept = _survivors(on_host(dets), best_first(on_host(scores)), _plain_overlap, threshold)
    return cast(np.fromiter(kept, int), integer())


class _Image(NamedTuple):
    """The candidates of one image."""

    boxes: Float[np.ndarray, "classes boxes 4"]
    scores: Float[np.ndarray, "classes boxes"]
    positions: Int[np.ndarray, "classes boxes"]
    """The index that Paddle reports for each, which runs through the whole batch."""


def _images(boxes: np.ndarray, scores: np.ndarray, counts: Array | None) -> Iterator[_Image]:
    if boxes.shape[-1] != 4:
        raise ConversionError(f"a box must have 4 coordinates, but has {boxes.shape[-1]}; polygons are not supported")
    if scores.ndim == 3:  # [batch, classes, boxes], and the classes share the boxes
        _, classes, count = scores.shape
        for index in range(len(scores)):
            positions = np.broadcast_to(index * count + np.arange(count), (classes, count))
            yield _Image(np.broadcast_to(boxes[index], (classes, count, 4)), scores[index], positions)
    else:  # [boxes, classes], with the images end to end, and each class has its own boxes
        positions = np.arange(scores.size).reshape(scores.shape)
        for rows in np.split(np.arange(len(scores)), np.cumsum(np.asarray(counts))[:-1]):
            yield _Image(boxes[rows].swapaxes(0, 1), scores[rows].T, positions[rows].T)


def _candidates(scores: np.ndarray, threshold: float, limit: int) -> np.ndarray:
    (passing,) = np.nonzero(scores > threshold)
    return passing[best_first(scores[passing], limit)]


class _Found(NamedTuple):
    """Detections of one image."""

    rows: Float[np.ndarray, "kept 6"]
    positions: Int[np.ndarray, " kept"]

    @classmethod
    def of(cls, image: _Image, labels: int | np.ndarray, kept: np.ndarray, scores: np.ndarray) -> "_Found":
        rows = np.column_stack([np.full_like(scores, labels), scores, image.boxes[labels, kept]])
        return cls(rows, image.positions[labels, kept])

    @classmethod
    def join(cls, parts: list["_Found"]) -> "_Found":
        rows = np.concatenate([np.zeros((0, 6), np.float32), *(part.rows for part in parts)])
        return cls(rows, np.concatenate([np.zeros(0, int), *(part.positions for part in parts)]))

    def take(self, indices: np.ndarray) -> "_Found":
        return _Found(self.rows[indices], self.positions[indices])


def _detections(images: list[_Found]) -> Detections:
    rows, positions = _Found.join(images)
    counts = np.array([len(image.rows) for image in images])
    return cast(rows), cast(positions[:, None], np.int32), cast(counts, np.int32)


@operator("detection.multiclass_nms")
def multiclass_nms(
    boxes: Array, scores: Array, counts: Int[Array, " batch"] | None, *, score_threshold: float, nms_top_k: int,
    keep_top_k: int, nms_threshold: float, eta: float, background: int, in_pixels: bool,
) -> Detections:  # fmt: skip
    """Suppresses within each class, then keeps the best `keep_top_k` of each image. They come class by class."""
    overlap = functools.partial(_paddle_overlap, in_pixels=in_pixels)

    def in_class(image: _Image, label: int) -> Iterator[tuple[float, int, int]]:
        order = _candidates(image.scores[label], score_threshold, nms_top_k)
        for box in _survivors(image.boxes[label], order, overlap, nms_threshold, eta):
            yield -image.scores[label, box], label, box

    results = []
    for image in _images(on_host(boxes), on_host(scores), counts):
        # Each class gives its survivors best first, so the work stops once the image has enough of them.
        classes = [in_class(image, label) for label in range(len(image.scores)) if label != background]
        best = itertools.islice(heapq.merge(*classes), None if keep_top_k < 0 else keep_top_k)
        kept = [(label, box) for _, label, box in best]
        if scores.ndim == 2:  # in this form Paddle leaves the boxes of a class in their order
            kept.sort()
        else:
            kept.sort(key=lambda pair: pair[0])
        labels, indices = np.array(kept, int).reshape(-1, 2).T
        results.append(_Found.of(image, labels, indices, image.scores[labels, indices]))
    return _detections(results)


@np.errstate(all="ignore")
def _decay(boxes: np.ndarray, in_pixels: bool, sigma: float | None) -> np.ndarray:
    """The factor for each score, given the boxes in order of score. See Wang et al., "SOLOv2" (2020)."""
    overlaps = np.tril(_paddle_overlap(boxes[:, None], boxes[None], in_pixels), -1)  # with each better box

    # A better box counts for less if it is itself overlapped by one that is better still.
    own = np.fmax.reduce(overlaps, axis=1, initial=0)[None]
    factors = (1 - overlaps) / (1 - own) if sigma is None else np.exp((own**2 - overlaps**2) * sigma)
    return np.fmin.reduce(factors, axis=1, initial=1, where=np.tri(len(boxes), k=-1, dtype=bool))


@operator("detection.matrix_nms")
def matrix_nms(
    boxes: Float[Array, "batch boxes 4"], scores: Float[Array, "batch classes boxes"], *, score_threshold: float,
    post_threshold: float, nms_top_k: int, keep_top_k: int, sigma: float | None, background: int, in_pixels: bool,
) -> Detections:  # fmt: skip
    """Lowers the scores of overlapped boxes: linearly, or with `sigma` by a Gaussian. They come best first."""
    results = []
    for image in _images(on_host(boxes), on_host(scores), None):
        classes = []
        for label, class_scores in enumerate(image.scores):
            if label == background:
                continue
            order = _candidates(class_scores, score_threshold, nms_top_k)
            decayed = class_scores[order] * _decay(image.boxes[label, order], in_pixels, sigma)
            passes = decayed > post_threshold
            classes.append(_Found.of(image, label, order[passes], decayed[passes]))
        found = _Found.join(classes)
        results.append(found.take(best_first(found.rows[:, 1], keep_top_k)))
    return _detections(results)


def _moved_anchors(anchors: np.ndarray, deltas: np.ndarray, in_pixels: bool) -> np.ndarray:
    sides = anchors[:, 2:] - anchors[:, :2] + in_pixels
    centers = anchors[:, :2] + sides / 2 + deltas[:, :2] * sides
    sides = sides * np.exp(np.minimum(deltas[:, 2:], _LARGEST_LOG_GROWTH))
    return np.concatenate([centers - sides / 2, centers + sides / 2 - in_pixels], axis=1)


@operator("detection.proposals")
def proposals(
    scores: Float[Array, "batch anchors height width"], deltas: Float[Array, "batch anchors*4 height width"],
    image_sizes: Float[Array, "batch _"], anchors: Float[Array, "... 4"], variances: Float[Array, "... 4"], *,
    top_k_before: int, top_k_after: int, threshold: float, eta: float, min_size: float, in_pixels: bool,
) -> tuple[Float[Array, "kept 4"], Float[Array, "kept 1"], Int[Array, " batch"]]:  # fmt: skip
    """The regions that a Faster R-CNN looks at, their scores, and how many each image has.

    A row of `image_sizes` is a height and a width. Paddle 1.x adds the factor by which the image was scaled, and
    `min_size` then applies to the original.
    """
    overlap = functools.partial(_paddle_overlap, in_pixels=in_pixels)
    all_anchors, all_variances = on_host(anchors).reshape(-1, 4), on_host(variances).reshape(-1, 4)
    regions, region_scores = [], []
    for score_map, delta_map, (height, width, *scale) in zip(*map(on_host, (scores, deltas, image_sizes)), strict=True):
        # The anchors are listed cell by cell.
        flat_scores, flat_deltas = np.moveaxis(score_map, 0, -1).ravel(), np.moveaxis(delta_map, 0, -1).reshape(-1, 4)
        best = best_first(flat_scores, top_k_before or -1)
        boxes = _moved_anchors(all_anchors[best], flat_deltas[best] * all_variances[best], in_pixels)
        boxes = boxes.clip(0, np.array([[width, height, width, height]]) - in_pixels)

        sides = (boxes[:, 2:] - boxes[:, :2]) / (scale[0] if scale else 1) + in_pixels
        (kept,) = np.nonzero((sides >= max(min_size, 1)).all(1))
        if threshold > 0:
            survivors = _survivors(boxes, kept, overlap, threshold, eta)
            kept = np.fromiter(itertools.islice(survivors, top_k_after if top_k_after > 0 else None), int)
        if len(kept):
            regions.append(boxes[kept])
            region_scores.append(flat_scores[best[kept]])
        else:  # Paddle gives every image at least one
            regions.append(np.zeros((1, 4), boxes.dtype))
            region_scores.append(np.zeros(1, boxes.dtype))
    counts = np.array([len(boxes) for boxes in regions])
    return cast(np.concatenate(regions)), cast(np.concatenate(region_scores)[:, None]), cast(counts, np.int32)
