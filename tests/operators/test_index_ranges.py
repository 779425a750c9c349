"""Where PyTorch raises for an index out of range, the result holds NaN."""

import jax
import numpy as np
import pytest
from capturing import convert, expected
from parity import assert_close, normal

from converters import ConversionError
from converters.ops.registry import OPERATORS

torch = pytest.importorskip("torch")


def per_element(index):
    return index[None][np.zeros(3, int)]


WRITES = {
    "index_add": lambda x, index, values: (x, 1, index, values),
    "index_copy": lambda x, index, values: (x, -1, index, values),
    "index_fill": lambda x, index, values: (x, 1, index, 2.0),
    "index_reduce": lambda x, index, values: (x, 1, index, values, "prod"),
    "index_put": lambda x, index, values: (x, [None, index], values, True),
    "scatter": lambda x, index, values: (x, 1, per_element(index), values),
    "scatter_add": lambda x, index, values: (x, 1, per_element(index), values),
    "scatter_reduce": lambda x, index, values: (x, 1, per_element(index), values, "amax"),
    "put": lambda x, index, values: (x[0], index, values[0]),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", WRITES)
def test_writing_gives_nan_exactly_where_torch_raises(rng, name):
    x, values = normal(rng, 3, 5), normal(rng, 3, 2)

    def ours(index):
        return OPERATORS[name].function(*WRITES[name](x, index, values))

    compiled = jax.jit(ours)
    for last in (-6, -5, -1, 4, 5):
        index = np.array([2, last])
        results = compiled(index), ours(index.astype(np.int32))
        try:
            theirs = getattr(torch.ops.aten, name)(*WRITES[name](*map(torch.tensor, (x, index, values))))
        except (IndexError, RuntimeError):
            assert last != 4
            assert np.isnan(results).all()
        else:
            assert_close(results, [theirs.numpy()] * 2)


class Labels(torch.nn.Module):
    def forward(self, labels, x):
        marks = torch.nn.functional.one_hot(labels, 4)
        return marks.float(), marks.t() * x, marks.sum(0).type_as(x), marks


@pytest.mark.parametrize("form", ["traced", "scripted", pytest.param("live", marks=pytest.mark.slow)])
def test_a_label_that_is_no_class(rng, form):
    labels, x = np.array([3, 0, 1]), normal(rng, 4, 3)
    model = convert(Labels(), [labels, x], form)
    run = jax.jit(lambda labels: model(labels, x))
    assert_close(run(labels), expected(Labels(), labels, x))
    for wrong in (np.array([3, 4, 1]), np.array([-1, 0, 1])):
        *floats, integers = run(wrong)
        assert all(np.isnan(y).all() for y in floats)
        assert integers.min() == np.iinfo(np.int32).min
        with pytest.raises(ConversionError, match="out of range"):
            model(wrong, x)
