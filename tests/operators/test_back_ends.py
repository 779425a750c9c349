"""Every kernel on every back end for a CPU: seeded odd sizes, empty sequences, and NaN in the padding.

The expected values are those of "reference", which is plain autodiff, in float64. The other files here compare that
and the automatic choice with PyTorch and Paddle. In each family the last cases are large enough for several blocks
and threads.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from parity import normal

from fusedops import Ragged
from fusedops.kernels import cells
from fusedops.kernels.attention import attention
from fusedops.kernels.backends import preferring
from fusedops.kernels.convolution import convolve
from fusedops.kernels.dropout import Dropout
from fusedops.kernels.experts import grouped_product
from fusedops.kernels.images import match_conv_topk
from fusedops.kernels.linear import project, project_steps
from fusedops.kernels.normalization import batch_norm, layer_norm, static_batch_norm
from fusedops.kernels.pooling import max_pool
from fusedops.kernels.scan import Weights, scan
from fusedops.kernels.scores import Masks, Scoring, Segments
from fusedops.kernels.search import search_attention
from fusedops.kernels.windows import Geometry


def with_gradients(function, implementation, inputs):
    """The outputs, and each input's gradient under a seeded cotangent."""

    def step(*inputs):
        outputs, pull_back = jax.vjp(function, *inputs)
        rng = np.random.default_rng(1)
        return outputs, pull_back(jax.tree.map(lambda y: jnp.asarray(normal(rng, *y.shape), y.dtype), outputs))

    with preferring(implementation):
        lowered = jax.jit(step).lower(*inputs)
    return lowered.compile()(*inputs), "fusedops_" in lowered.as_text()


@pytest.fixture
def check(request, back_end, _expected={}):  # noqa: B006
    def check(function, *inputs, padding=None):
        """Each result must be within 1e-5 of its largest value. `padding` marks where each input gets NaN."""
        case = request.node.originalname, str({**request.node.callspec.params, "back_end": None})
        if case not in _expected:  # all back ends share it
            with jax.enable_x64():
                wide = jax.tree.map(lambda x: x.astype(np.float64), inputs)
                _expected[case] = jax.device_get(with_gradients(function, "reference", wide)[0])
        for index, mask in (padding or {}).items():
            inputs = (*inputs[:index], np.where(mask, np.float32("nan"), inputs[index]), *inputs[index + 1 :])
        actual, is_native = with_gradients(function, back_end, inputs)
        assert is_native == (back_end == "native")
        for (path, ours), exact in zip(
            jax.tree.leaves_with_path(actual), jax.tree.leaves(_expected[case]), strict=True
        ):
            assert ours.shape == exact.shape
            largest = max(np.abs(exact[np.isfinite(exact)]).max(initial=0), 1)
            np.testing.assert_allclose(ours, exact, rtol=0, atol=1e-5 * largest, err_msg=str(path))

    return check


def draw_lengths(rng, batch, steps):
    """With an empty sequence and a full one, if there is room. Returns the padding's mask too."""
    lengths = rng.integers(0, steps + 1, batch)
    lengths[0], lengths[-1] = 0, steps
    return lengths, (np.arange(steps)[None] >= lengths[:, None])[..., None]


@pytest.mark.parametrize("sizes", [(1, 1, 1), (7, 3, 67), (13, 35, 18), (1300, 41, 23), (155, 803, 421)], ids=str)
def test_product(check, rng, sizes):
    rows, inputs, outputs = sizes
    check(lambda x, kernel: project(x, kernel, None), normal(rng, rows, inputs), normal(rng, inputs, outputs))


@pytest.mark.parametrize("is_empty", [False, True])
def test_product_of_real_steps(check, rng, is_empty):
    lengths, padding = (np.zeros(5, int), True) if is_empty else draw_lengths(rng, 5, 9)
    x, kernel = normal(rng, 5, 9, 19), normal(rng, 19, 33)
    check(lambda x, kernel: project_steps(Ragged(x, lengths), kernel, None).values, x, kernel, padding={0: padding})


@pytest.mark.parametrize("sizes", [(2, 7, 3, 1), (45, 3, 19, 33), (700, 3, 150, 131), (900, 61, 37, 50)], ids=str)
def test_grouped_product(check, rng, sizes):
    rows, groups, inputs, outputs = sizes
    counts = rng.multinomial(rows - 1, rng.dirichlet(np.ones(groups - 1)))
    ends = np.insert(counts, 1, 0).cumsum().astype(np.int32)  # the second group is empty, and the last row has none
    x, matrices = normal(rng, rows, inputs), normal(rng, groups, inputs, outputs)
    padding = np.arange(rows)[:, None] == rows - 1
    check(lambda x, matrices: grouped_product(x, matrices, jnp.array(ends)), x, matrices, padding={0: padding})


@pytest.mark.parametrize("seed", range(9))
def test_convolution(check, seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    window, strides, dilation = rng.integers(1, 4, (3, rank)).tolist()
    padding, size = rng.integers(-1, 5, (rank, 2)).tolist(), rng.integers(9, (70, 20, 12)[rank - 1], rank)
    groups, inputs, outputs = [(1, 5, 19), (3, 2, 7), (21, 1, 1 + seed % 2)][seed // 3]
    x, kernel = normal(rng, 2, *size, groups * inputs), normal(rng, *window, inputs, groups * outputs)
    check(lambda x, kernel: convolve(x, kernel, strides, padding, None, dilation, None, groups), x, kernel)


@pytest.mark.parametrize("seed", range(6))
def test_transposed_convolution(check, seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    window, spread, dilation = rng.integers([[1], [2], [1]], 4, (3, rank)).tolist()
    padding, size = rng.integers(-1, 5, (rank, 2)).tolist(), rng.integers(5, (70, 20, 8)[rank - 1], rank)
    groups, inputs, outputs = [(1, 25, 19), (3, 2, 7), (37, 1, 1)][seed // 2]
    x, kernel = normal(rng, 2, *size, groups * inputs), normal(rng, *window, inputs, groups * outputs)
    check(lambda x, kernel: convolve(x, kernel, (1,) * rank, padding, spread, dilation, None, groups), x, kernel)


@pytest.mark.parametrize(
    ("shape", "window", "stride", "groups", "outputs"),
    [
        ((1, 61, 47, 3), (7, 7), 2, 1, 37),
        ((3, 15, 14, 70), (3, 3), 2, 1, 150),
        ((2, 17, 13, 45), (1, 1), 2, 1, 71),
        ((3, 27, 23, 45), (1, 1), 1, 1, 71),
        ((1, 50, 43, 52), (5, 3), 1, 52, 52),
        ((3, 47, 43, 35), (3, 3), 1, 5, 55),
    ],
    ids=["stem", "strided", "strided pointwise", "pointwise", "depthwise", "grouped"],
)
def test_large_convolution(check, rng, shape, window, stride, groups, outputs):
    x, kernel = normal(rng, *shape), normal(rng, *window, shape[-1] // groups, outputs)
    check(lambda x, kernel: convolve(x, kernel, (stride,) * 2, "SAME", feature_group_count=groups), x, kernel)


@pytest.mark.parametrize(
    ("shape", "outputs", "padding"),
    [
        ((2, 9, 7, 17), 21, [(1, 1), (1, 1)]),
        ((3, 10, 13, 16), 35, [(0, 3), (-1, 0)]),
        ((1, 45, 38, 40), 24, [(1, 1), (2, 0)]),
        ((9, 14, 11, 83), 139, [(1, 1), (1, 1)]),
    ],
    ids=str,
)
def test_winograd(check, rng, shape, outputs, padding):
    x, kernel = normal(rng, *shape), normal(rng, 3, 3, shape[-1], outputs)
    check(lambda x, kernel: convolve(x, kernel, (1, 1), padding, precision="default"), x, kernel)


def test_a_nan_reaches_only_the_pixels_whose_window_covers_it(back_end, rng):
    x, kernel = normal(rng, 1, 12, 12, 16), normal(rng, 3, 3, 16, 16)
    x[0, 5, 6, 2] = np.nan
    with preferring(back_end):
        y = convolve(x, kernel, (1, 1), "SAME", precision="default")
    assert np.isnan(y[0, 4:7, 5:8]).all()
    assert np.isnan(y).sum() == 3 * 3 * 16


@pytest.mark.parametrize("seed", range(3))
def test_an_outlier_spoils_nothing_outside_its_windows(back_end, seed):
    rng, padding = np.random.default_rng(seed), [[(1, 1), (1, 1)], [(0, 2), (1, 0)], [(1, 1), (2, -1)]][seed]

    @functools.partial(jax.jit, static_argnums=3)
    def results(x, kernel, d_y, precision):
        y, pull_back = jax.vjp(lambda x, kernel: convolve(x, kernel, (1, 1), padding, precision=precision), x, kernel)
        return y, *pull_back(d_y[:, :, : y.shape[2]])

    for fill, place in itertools.product((-1e9, 1e4, -np.inf), ("pixel", "half", "among zeros", "cotangent")):
        x, kernel, d_y = normal(rng, 2, 13, 14, 19), normal(rng, 3, 3, 19, 21), normal(rng, 2, 13, 14, 21)
        row, column = rng.integers(3, 10, 2)
        if place == "cotangent":
            d_y[1, row, column, 4], x[1, row - 2 : row + 3, column - 2 : column + 3] = fill, 0
        elif place == "half":
            x[:, row:], d_y[:, row - 2 :] = fill, 0
        else:
            x[1] *= place == "pixel"
            x[1, row, column, 7], d_y[1, row - 2 : row + 3, column - 2 : column + 3] = fill, 0
        with preferring(back_end):
            pairs = [jax.device_get(results(x, kernel, d_y, precision)) for precision in ("default", "highest")]
        for quick, exact in zip(*pairs, strict=True):
            is_ordinary = np.abs(exact).max(-1) < 300
            np.testing.assert_allclose(quick[is_ordinary], exact[is_ordinary], atol=2e-3)
            np.testing.assert_array_equal(np.isfinite(quick), np.isfinite(exact))


def test_the_highest_precision_does_without_winograd(back_end, rng):
    """Small integers multiply and add exactly, but not in Winograd's domain."""
    x, kernel = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((2, 12, 12, 16), (3, 3, 16, 16)))
    with preferring(back_end):
        exact, quick = (np.asarray(convolve(x, kernel, (1, 1), "SAME", precision=p)) for p in ("highest", "default"))
    assert (exact == exact.round()).all()
    assert (quick != exact).any() == (back_end == "native")


@pytest.mark.parametrize("shape", [(3, 23, 5), (2, 9, 11, 19), (1, 7, 8, 9, 3), (1, 91, 83, 37)], ids=str)
def test_max_pooling(check, shape):
    rng, rank = np.random.default_rng(len(shape)), len(shape) - 2
    geometry = Geometry((3, 2, 3)[:rank], (2, 1, 2)[:rank], ((1, 1), (0, 1), (1, 0))[:rank], (1, 2, 1)[:rank])
    check(lambda x: max_pool(x, geometry), rng.integers(-3, 3, shape).astype(np.float32))  # with many ties


@pytest.mark.parametrize("shape", [(2, 1), (5, 7, 19), (3, 41, 37, 35)], ids=str)
@pytest.mark.parametrize("stored", [False, True])
def test_batch_norm(check, rng, shape, stored):
    x, (scale, bias, mean, root) = 100 + normal(rng, *shape), normal(rng, 4, shape[-1])
    if stored:
        check(lambda *arrays: static_batch_norm(*arrays, 0.1, x.ndim - 1), x, scale, bias, 100 + mean, root**2)
    else:
        check(lambda *arrays: batch_norm(*arrays, 0.1, x.ndim - 1), x, scale, bias)


@pytest.mark.parametrize("shape", [(1, 1), (5, 7, 19), (3, 451, 83)], ids=str)
def test_layer_norm(check, rng, shape):
    check(lambda *arrays: layer_norm(*arrays, 0.1), 10 + normal(rng, *shape), *normal(rng, 2, shape[-1]))


CELLS = {
    "tanh": (cells.SimpleCell("tanh"), 1, 1),
    "relu": (cells.SimpleCell("relu"), 1, 1),
    "lstm": (cells.LSTMCell(), 4, 2),
    "gru": (cells.GRUCell(), 3, 1),
    "grnn": (cells.GRNNCell(), 3, 1),
}


@pytest.mark.parametrize(
    ("name", "sizes", "reverse"),
    [
        *((name, (5, 6, 3, 19), index % 2 == 1) for index, name in enumerate(CELLS)),
        ("lstm", (2, 1, 1, 1), True),
        ("gru", (1, 9, 7, 150), False),
        ("lstm", (29, 7, 11, 133), True),
        ("grnn", (40, 5, 11, 70), True),
    ],
    ids=str,
)
def test_recurrence(check, rng, name, sizes, reverse):
    (cell, gates, parts), (batch, steps, inputs, hidden) = CELLS[name], sizes
    lengths, _ = draw_lengths(rng, batch, steps)
    kernels = (normal(rng, rows, gates * hidden) / rows**0.5 for rows in (inputs, hidden))
    weights = Weights(*kernels, *normal(rng, 2, gates * hidden))
    x, carry = normal(rng, steps, batch, inputs), tuple(normal(rng, parts, batch, hidden))
    live = np.arange(steps)[:, None, None] < lengths[None, :, None]
    check(lambda x, w, carry: scan(cell, w, x, carry, live, reverse=reverse), x, weights, carry, padding={0: ~live})


def test_recurrence_of_only_empty_sequences(check, rng):
    weights, carry = Weights(normal(rng, 3, 8), normal(rng, 2, 8), None, None), tuple(normal(rng, 2, 4, 2))
    live, x = np.zeros((5, 4, 1), bool), normal(rng, 5, 4, 3)
    check(lambda x, w, carry: scan(cells.LSTMCell(), w, x, carry, live), x, weights, carry, padding={0: True})


@pytest.mark.parametrize("seed", range(12))
def test_attention(check, seed):
    """Each mask and each bias varies along a random choice of axes."""
    rng = np.random.default_rng(seed)
    batch, key_heads, group = rng.integers(1, 4, 3) if seed < 8 else (1 + seed % 2, 1, 1 + seed // 10)
    queries, keys = rng.integers(1, 40, 2) if seed < 8 else rng.integers(390, 800, 2)
    depth, width = rng.integers(1, 80, 2)
    scores = np.array([batch, key_heads * group, queries, keys])
    lengths, _ = draw_lengths(rng, batch, keys - seed % 3)
    padding = np.arange(keys)[None] >= lengths[:, None]
    padding[:, keys // 2] |= seed % 2 == 1  # a hole
    keep = (~padding[:, None, None], *(rng.random(np.where(rng.random(4) < 0.6, scores, 1)) < 0.9,) * (seed % 4 > 0))
    biases = tuple(normal(rng, *np.where(rng.random(3) < 0.6, scores[:3], 1), keys) for _ in range(seed % 3))
    by_query = normal(rng, 1, 1, queries, 1)
    offset = [None, 0, None, 3, -2][seed % 5]

    def attend(query, key, value, biases):
        dropout = Dropout(jax.random.split(jax.random.key(seed))[0], 0.3) if seed % 2 else None
        biases += (by_query,) * (seed % 6 == 1)
        return attention(query, key, value, Masks(keep, biases), Scoring(None, offset), scale=0.2, dropout=dropout)[0]

    query = normal(rng, batch, queries, key_heads * group, depth)
    key, value = (normal(rng, batch, keys, key_heads, size) for size in (depth, width))
    check(attend, query, key, value / 2, biases, padding=dict.fromkeys((1, 2), padding[..., None, None]))


@pytest.mark.parametrize(
    ("length", "scoring"),
    [
        (37, Scoring(-3, 2, soft_cap=1.5)),
        (800, Scoring(-90, 0, soft_cap=4.0)),
        (37, Scoring(None, 0, 2.0, -3.0)),
        (37, Scoring(-5, None, None, -1e4, "biases")),
        (410, Scoring(None, 0, None, -2.0, "product")),
        (410, Scoring(-20, 0, None, -1e30)),
    ],
    ids=str,
)
def test_attention_with_a_window_a_cap_and_finite_masks(check, rng, length, scoring):
    """The first sequence is padded at its start, so under a causal mask its first queries see no key."""
    keep = (np.arange(length)[None] >= np.array([[7], [0]]))[:, None, None]

    def attend(query, key, value, by_key, by_query):
        biases = (by_key, by_query) if length < 40 else (by_key,)
        return attention(query, key, value, Masks((keep,), biases), scoring, dropout=Dropout(jax.random.key(0), 0.2))[0]

    heads = normal(rng, 2, length, 4, 9), normal(rng, 2, length, 2, 9), normal(rng, 2, length, 2, 5)
    check(attend, *heads, normal(rng, 4, 1, length)[None], normal(rng, 2, 1, length, 1))


@pytest.mark.parametrize("seed", range(4))
def test_attention_skips_only_what_does_not_count(check, seed):
    """Packed documents, padding on either side, and outputs that nothing reads."""
    rng, length = np.random.default_rng(seed), [1100, 1100, 430, 150][seed]
    ids = (rng.random((2, length)) < 5 / length).cumsum(1) % 4  # an id may come back
    real = (np.arange(length) >= np.array([[length * 5 // 8], [0]])) & (np.arange(length) < np.array([[length], [83]]))
    segments = Segments(ids[:, None, :, None], ids[:, None, None])
    keep, segments, scoring = [
        ((), segments, Scoring(None, 0)),
        ((real[:, None, None],), None, Scoring(-300, 40)),
        ((segments.queries == segments.keys,), None, Scoring(hidden_score=-1e30)),
        ((real[:, None, None],), segments, Scoring(None, 0, hidden_score=-1e9)),
    ][seed]
    is_read = (rng.random((2, length, 2, 1)) < 0.7) & real[..., None, None]

    def attend(query, key, value, bias):
        masks, dropout = Masks(keep, (bias,), segments=segments), Dropout(jax.random.key(seed), 0.2)
        return attention(query, key, value, masks, scoring, dropout=dropout)[0] * is_read

    heads = normal(rng, 2, length, 2, 9), normal(rng, 2, length, 1, 9), normal(rng, 2, length, 1, 5)
    check(attend, *heads, normal(rng, 1, 1, 1, length))


def test_attention_with_a_bias_that_all_heads_share(check, rng):
    biases = normal(rng, 1, 1, 70, 90), normal(rng, 3, 4, 1, 90)
    heads = normal(rng, 3, 70, 4, 19), normal(rng, 3, 90, 2, 19), normal(rng, 3, 90, 2, 21)
    check(lambda query, key, value, biases: attention(query, key, value, Masks(add=biases))[0], *heads, biases)


def test_search_attention(check, rng):
    lengths, padding = draw_lengths(rng, 19, 21)
    x, kernel = normal(rng, 19, 21, 35), normal(rng, 35, 35) / 6
    check(
        lambda x, kernel: search_attention(Ragged(x, lengths), kernel, 0.3, 1.5).values, x, kernel, padding={0: padding}
    )


@pytest.mark.parametrize(
    ("sizes", "window", "topks"),
    [
        ((4, 3, 5, 7), (1, 1, 1, 1), (9,)),
        ((5, 7, 19, 6), (2, 4, 3, 2), (3, 1)),
        ((19, 12, 70, 33), (5, 3, 4, 7), (1, 5)),
    ],
    ids=str,
)
def test_matching(check, rng, sizes, window, topks):
    batch, x_steps, y_steps, features = sizes
    (x_lengths, x_padding), (y_lengths, y_padding) = (
        draw_lengths(rng, batch, x_steps),
        draw_lengths(rng, batch, y_steps),
    )
    y_lengths, y_padding = np.roll(y_lengths, 1), np.roll(y_padding, 1, 0)
    # Multiples of a power of two add exactly, so float32 and float64 rank alike, and many values tie.
    shapes = (batch, x_steps, features), (batch, y_steps, features), (features, window[2], features), window
    x, y, *kernels = (rng.integers(-2, 3, shape).astype(np.float32) / 4 for shape in shapes)

    def match(x, y, *kernels):
        return match_conv_topk(Ragged(x, x_lengths), Ragged(y, y_lengths), *kernels, topks).values

    check(match, x, y, *kernels, padding={0: x_padding, 1: y_padding})
