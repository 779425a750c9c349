"""Sources whose integers or inputs need 64 bits, while JAX has 32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from capturing import convert, expected
from flax import nnx
from parity import assert_close, normal, randomize

from converters import ConversionError, load_model, verify

torch = pytest.importorskip("torch")
nn = torch.nn

import zoo  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SMALL = np.arange(12).reshape(3, 4)
jitted = nnx.jit(lambda model, *inputs: model(*inputs))


def large_ids(rng):
    return rng.integers(2**30, 2**31, (3, 4)) * rng.choice([-1, 1], (3, 4))


def has_callback(model, *inputs):
    return "callback" in str(jax.make_jaxpr(lambda *inputs: model(*inputs))(*inputs))


def in_place(x):
    h = torch.zeros_like(x[:, 0])
    for column in x.unbind(1):
        h *= 1000003
        h += column
    h %= 1009
    return h


def hashes(self, x):
    with torch.no_grad():
        untracked = x * 31
    return (
        x * 50257 % 5,
        ((x << 13) ^ (x >> 3)) & 0xFFFF,
        (x * 2654435761 & 0xFFFFFFFF) % 97,
        (x * x).sum(1) % 11 + x.cumsum(0)[1:, :3].t().amax(1) % 13,
        x**2 // 7 % 17,
        (x + x > 0) & (x[:, :2].prod(1, keepdim=True) > 2**40),
        torch.stack([x * 3, untracked], -1).flatten(1)[:, [0, 5]] % 19,
        torch.where(x > 0, x * 7, x - x.flip(0)).sort(1)[1],
        (x * torch.arange(4) * 99991 + torch.arange(4) * 2**31) % 23,
        in_place(x),
        (x * 1103515245 + 12345).int() % 29,
    )


@pytest.mark.parametrize("form", ["traced", pytest.param("live", marks=pytest.mark.slow)])
def test_large_intermediate_integers_are_exact_without_a_check(rng, form):
    source, ids = zoo.Function(hashes), large_ids(rng)
    model = convert(source, [ids], form)
    for outputs in (model(ids), jitted(model, ids)):
        assert_close(outputs, expected(source, ids), 0)
    assert not has_callback(model, ids)


class RollingHash(nn.Module):
    def forward(self, x):
        h = torch.zeros_like(x[0])
        for row in range(x.size(0)):
            h = (h * 1000003 + x[row]) % 999983
        return h + (int(x[0, 0]) * 50257 + 3) // 7 % 99991


def test_a_scripts_loops_and_python_integers_are_exact(rng):
    ids = large_ids(rng).repeat(3, 0)
    assert_close(jitted(convert(RollingHash(), [ids], "scripted"), ids), expected(RollingHash(), ids), 0)


def test_int32_wraps_around_as_in_the_source(rng):
    source = zoo.Function(lambda self, x, y: (x * 1664525 % 7, (y.int()[1:] * 69069 + 1) % 11, x.long() * 69069 % 13))
    inputs = large_ids(rng).astype(np.int32), large_ids(rng)
    for form in ("traced", "exported"):
        assert_close(jitted(convert(source, inputs, form), *inputs), expected(source, *inputs), 0)


def test_a_hashed_embedding_has_the_sources_outputs_and_gradients(rng):
    def forward(self, x):
        return self.table(x * 50257 % 7) * ((x * 40503) / 2**46)[..., None] + (x * 3).float()[..., None] / 2**32

    source, ids = randomize(zoo.Function(forward, table=nn.Embedding(7, 5)), rng), large_ids(rng)
    assert verify(source, ids, model=convert(source, [SMALL], "traced")).ok


@pytest.mark.parametrize("function", [lambda x: x * 50257, lambda x: x << 9, lambda x: x.abs().cumsum(1)])
def test_an_output_that_overflows_is_refused_at_load_and_at_any_later_call(rng, function):
    source, ids = zoo.Function(lambda self, x: function(x)), large_ids(rng)
    with pytest.raises(ConversionError, match=r"jax_enable_x64.*dtype="):
        load_model(torch.jit.trace(source, torch.tensor(ids)))
    model = convert(source, [SMALL], "traced")
    assert_close(jax.vmap(lambda x: jitted(model, x))(np.stack([SMALL, SMALL]))[1], expected(source, SMALL), 0)
    with pytest.raises(ConversionError, match="jax_enable_x64"):
        model(ids)
    with pytest.raises(Exception, match="jax_enable_x64"):
        jax.block_until_ready(jitted(model, ids))
    with jax.enable_x64():
        np.testing.assert_array_equal(jitted(model, ids), expected(source, ids)[0])


def test_positions_masks_and_index_arithmetic_need_no_check(rng):
    def forward(self, ids, mask):
        positions = mask.cumsum(1) * mask + 1
        last = self.table(positions)[torch.arange(len(ids)), mask.sum(1) - 1]
        picked = self.table.weight.flatten()[ids * 5 + mask] * (1 - mask) / mask.sum(1, keepdim=True)
        return last, picked, ids + 1, ids.ne(0).long().sum(1), last.argmax(1) * 2, ids % 4 * 3

    source = randomize(zoo.Function(forward, table=nn.Embedding(13, 5)), rng)
    inputs = SMALL, np.tril(np.ones((3, 4), np.int64), 1)
    model = convert(source, inputs, "traced")
    assert not has_callback(model, *inputs)
    assert_close(jitted(model, *inputs), expected(source, *inputs))
    assert np.isnan(jitted(model, SMALL, inputs[1] * 2**16)[0]).all()  # 2**32 times a position is not row 0


@pytest.mark.parametrize("form", ["traced", "exported", "live"])
def test_an_example_that_needs_64_bits_is_refused(form):
    source = zoo.Function(lambda self, x: (x[1:] - x[:-1]).float())
    examples = [2**40 + np.arange(4), 1.7e9 + np.arange(4)]
    for example in examples[form == "traced" :]:  # the file of a trace has only the dtypes of its example
        with pytest.raises(ConversionError, match=r"jax_enable_x64.*dtype="):
            convert(source, [example], form)
    with jax.enable_x64():
        assert_close(jitted(convert(source, [example], form), example), np.ones(3))


def test_a_live_recording_is_checked_too():
    source, ids = zoo.Function(lambda self, x: x % 7), torch.tensor([2**40, 3])
    for recording in (torch.jit.trace(source, ids), torch.export.export(source, (ids,))):
        with pytest.raises(ConversionError, match="jax_enable_x64"):
            load_model(recording)


def test_floats_that_become_large_integers_are_refused():
    with pytest.raises(ConversionError, match="jax_enable_x64"):
        convert(zoo.Function(lambda self, x: (x * 1e9).long()), [np.float32([1, 7])], "exported")


def test_numpys_float64_is_refused_only_where_rounding_changes_the_result(rng):
    times = 1.7e9 + np.array([0.0, 5, 20, 50])
    with pytest.raises(ConversionError, match="jax_enable_x64"):
        load_model(zoo.Function(lambda self, t: t[1:] - t[:-1]), times)
    source = randomize(zoo.Function(lambda self, x: self.fc(x.double().sqrt().float()), fc=nn.Linear(4, 3)), rng)
    assert_close(load_model(source, times)(times), expected(source, times.astype(np.float32)))


def test_a_float64_module_takes_numpys_float64_as_it_is(rng):
    source, x = randomize(nn.Linear(4, 3).double(), rng), rng.normal(size=(2, 4))
    assert load_model(source, x, dtype=jnp.float32)(normal(rng, 2, 4)).dtype == np.float32
    with jax.enable_x64():
        assert verify(source, x, tolerance=1e-12).ok
