"""What `torch.export` takes for granted gives the source's result or an error: sizes of 1, caches and caught errors."""

import contextlib
import functools
import types

import numpy as np
import pytest
from capturing import assert_learns_alike, assert_same, strictly
from parity import normal, randomize

from converters import ConversionError, ConversionWarning, load_model, save_model, verify

torch = pytest.importorskip("torch")
zoo = pytest.importorskip("zoo", exc_type=ModuleNotFoundError)
nn, F = torch.nn, torch.nn.functional
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def rejecting_one(x):
    assert x.shape[0] > 1
    return x.std(0)


def restoring_the_batch(x):
    squeezed = x.squeeze()
    return squeezed / squeezed.shape[0]


@pytest.mark.parametrize(
    ("function", "shape", "message"),
    [
        (lambda x: x if x.shape[0] == 1 else x - x.mean(0), (1, 5), r"shape\[0\] != 1"),
        (lambda x: x * 2 if x.size(1) > 1 else x, (3, 1), r"shape\[1\] != 1"),
        (restoring_the_batch, (1, 5), r"shape\[0\] != 1"),
        slow(rejecting_one, (1, 5), r"shape\[0\] != 1"),
        slow(lambda x: x if x.shape == (1, 1) else -x, (1, 1), r"shape\[0\] != 1 or .*shape\[1\] != 1"),
        slow(lambda x: x.mean(0) if x.numel() else x.new_ones(5), (0, 5), r"shape\[0\] != 0"),
        slow(lambda x: x / (x.shape[0] - 1 or 7), (1, 5), r"shape\[0\] != 1"),
        slow(lambda x: x[:, :2].sum(1) / x[:, :2].shape[1], (3, 1), r"shape\[1\] != 1"),
        slow(lambda x: x * 2 if x.shape[0] % 3 == 0 else x, (4, 5), r"shape\[0\] % 3"),
    ],
)
def test_a_size_with_code_of_its_own_is_refused(rng, function, shape, message):
    source = zoo.Function(lambda self, x: function(x))
    model = load_model(source, np.zeros((3, 5), np.float32))
    assert_same(source, model, normal(rng, 6, 4))
    with pytest.raises(ConversionError, match=message):
        model(normal(rng, *shape))


def test_a_shortcut_for_a_size_of_one_goes_on_working(rng):
    def attend(self, x):
        y = F.scaled_dot_product_attention(x, x, x, is_causal=x.shape[1] > 1 and x.ndim == 3)
        return F.dropout(y, 0.5, self.training)

    source = zoo.Function(attend).eval()
    model = load_model(source, normal(rng, 2, 5, 4))
    assert_same(source, model, normal(rng, 1, 1, 4))
    model.train()
    assert model(normal(rng, 3, 1, 4)).shape == (3, 1, 4)


def test_a_size_is_refused_only_in_the_mode_that_treats_it_apart(rng, tmp_path):
    def forward(self, batch):
        return self.norm(batch["x"]) if not self.training or batch["x"].shape[0] > 1 else batch["x"]

    source, batch = zoo.Function(forward, norm=nn.BatchNorm1d(4)).eval(), {"x": normal(rng, 1, 4)}
    save_model(load_model(source, {"x": normal(rng, 3, 4)}), tmp_path)
    assert not source.norm.bias.any()
    model = load_model(tmp_path)
    assert_same(source, model, batch)
    model.train()
    with pytest.raises(ConversionError, match=r"\['x'\].shape\[0\] != 1.*dynamic_shapes=\{\}"):
        model(batch)


@pytest.mark.parametrize("shapes", [None, slow({})])
def test_an_example_of_that_size_gets_its_own_code(rng, shapes):
    source = zoo.Function(lambda self, x: x if x.shape[0] == 1 else x - x.mean(0))
    with contextlib.nullcontext() if shapes == {} else pytest.warns(ConversionWarning, match="had to fix"):
        model = load_model(source, np.zeros((1, 3), np.float32), dynamic_shapes=shapes)
    assert_same(source, model, normal(rng, 1, 3))


def check(x):
    if x.max() > 3:
        raise ValueError("too large")
    return x


def catching(risky, kind):
    def forward(self, x):
        try:
            return risky(x)
        except kind:
            return -x

    return forward


def suppressing(self, x):
    with contextlib.suppress(AssertionError):
        assert x.sum() > 0
        x = x * 2
    return x


@pytest.mark.parametrize(
    "forward",
    [
        catching(check, ValueError),
        catching(check, (KeyError, Exception)),
        catching(lambda x: x * 2 if x.sum().item() > 0 else x, RuntimeError),
        catching(lambda x: x * x.numpy().max(), Exception),
        catching(torch.linalg.cholesky, RuntimeError),
        catching(lambda x: x[x[0].long()], IndexError),
        suppressing,
    ],
)
def test_a_check_whose_exception_the_model_catches_is_refused(forward):
    with pytest.raises(ConversionError, match=r"branches on a tensor's value, by catching.*torch.where"):
        load_model(nn.Sequential(zoo.Function(forward)), torch.eye(3))


def test_a_check_whose_exception_gets_out_is_passed_over(rng):
    def forward(self, x):
        try:
            return catching(check, KeyError)(self, x).tanh()
        except ValueError as error:
            raise RuntimeError("a bad batch") from error

    source, x = zoo.Function(forward), normal(rng, 2, 3).clip(max=2)
    assert_same(source, load_model(source, x), x)


class Caching(nn.Module):
    """Keeps a bias that it computes from a weight, in the way that a subclass chooses."""

    def __init__(self):
        super().__init__()
        self.table, self.last = nn.Parameter(torch.zeros(3)), nn.Linear(4, 5)
        self.register_buffer("scale", torch.tensor([1.0, 2, 3, 4]))
        self.forget()

    def compute(self):
        return self.table[[2, 0, 1, 2]].exp()

    def forward(self, x):
        return self.last(x * self.scale + (self.compute() if self.training else self.cached()))


class InADict(Caching):
    def forget(self):
        self.cache = {}

    def cached(self):
        return self.cache.setdefault("cpu", self.compute())


class InAList(Caching):
    def forget(self):
        self.cache = []

    def cached(self):
        self.cache += [] if self.cache else [self.compute()]
        return self.cache[0]


class InAnAttribute(Caching):
    def forget(self):
        self.cache = None

    def cached(self):
        if self.cache is None:
            self.cache = self.compute().detach()
        return self.cache


class InABuffer(InAnAttribute):
    def forget(self):
        self.register_buffer("cache", None, persistent=False)


class InAnObject(Caching):
    def forget(self):
        self.cache = types.SimpleNamespace()

    def cached(self):
        if not hasattr(self.cache, "bias"):
            self.cache.bias = self.compute()
        return self.cache.bias


class BehindAFlag(Caching):
    def forget(self):
        self.register_buffer("cache", torch.zeros(4), persistent=False)
        self.is_filled = False

    def cached(self):
        if not self.is_filled:
            self.cache.copy_(self.compute().detach())
            self.is_filled = True
        return self.cache


class BehindALength(Caching):
    def forget(self):
        self.length = 0

    def cached(self):
        if self.length < 4:
            self.cache, self.length = self.compute().detach(), 4
        return self.cache


SHARED = {}


class InAGlobalDict(Caching):
    def forget(self):
        SHARED.clear()

    def cached(self):
        return SHARED.setdefault(4, self.compute().detach())


class FilledByEval(Caching):
    def forget(self):
        self.train(self.training)

    @torch.no_grad()
    def train(self, mode=True):
        self.cache = None if mode else self.compute()
        return super().train(mode)

    def cached(self):
        return self.cache


class Memoized(Caching):
    def forget(self):
        self.cached.cache_clear()

    @functools.cache  # noqa: B019
    def cached(self):
        return self.compute()


RARER = InAList, InABuffer, InAnObject, BehindAFlag, BehindALength, InAGlobalDict, Memoized


@pytest.mark.parametrize("kind", [InADict, InAnAttribute, FilledByEval, *map(slow, RARER)])
def test_a_value_cached_from_a_weight_follows_that_weight(rng, kind):
    source, x = randomize(nn.Sequential(nn.Tanh(), kind()), rng).eval(), normal(rng, 2, 4)
    with torch.no_grad():
        before = source(torch.tensor(x))
    with strictly():
        model = load_model(source, x)
    assert torch.equal(source(torch.tensor(x)), before)
    assert_same(source, model, x)

    model[1].table[...] += 1
    source[1].table.data += 1
    source[1].forget()
    assert_same(source, model, x)


def test_a_cache_passes_gradients_to_its_weight(rng):
    def forward(self, x):
        return x * self.cache.setdefault("scale", self.weight.exp())

    source, x = zoo.Function(forward, weight=nn.Parameter(torch.zeros(4)), cache={}), normal(rng, 2, 4)
    randomize(source, rng)(torch.tensor(x))
    model = load_model(source, x)
    model.train()
    assert_learns_alike(zoo.Function(lambda self, x: x * self.weight.exp(), weight=source.weight), model, x)


def test_a_cache_that_cannot_be_computed_again_is_refused(rng):
    source, x = InAnAttribute().eval(), torch.ones(2, 4)
    source(x)
    with pytest.raises(ConversionError, match=r"changed since in `cache`"):
        load_model(randomize(source, rng), x)

    layer = nn.Linear(4, 3)
    for kept in (layer.weight * 2, layer.weight.data):
        with pytest.raises(ConversionError, match=r"weight `layer.weight` and cached"):
            load_model(zoo.Function(lambda self, x, kept=kept: x @ kept.T, layer=layer), x)


def test_what_comes_from_the_inputs_is_no_cache_and_no_trial_changes_a_weight(rng):
    def forward(self, x):
        if not self.is_ready:
            self.layer.weight.data.mul_(2)
        if self.center is None:
            self.center = self.layer(x).detach().mean(0)
        return self.layer(x) - self.center

    source = zoo.Function(forward, layer=nn.Linear(600, 500), center=None, is_ready=True)
    x = normal(rng, 2, 600)
    before = source(torch.tensor(x))
    model = load_model(source, x)
    assert torch.equal(source(torch.tensor(x)), before)
    assert_same(source, model, normal(rng, 3, 600))


def test_a_weight_that_a_plain_list_holds_too_is_trained(rng):
    layer = randomize(nn.Linear(4, 3), rng)
    source = zoo.Function(lambda self, x: self.layer(x) * (x @ self.weights[0].T), layer=layer, weights=[layer.weight])
    x = normal(rng, 2, 4)
    assert_learns_alike(source, load_model(source, x), x)


def test_state_in_a_plain_attribute_is_refused_if_the_results_depend_on_it(rng):
    def forward(self, x):
        self.calls += 1
        return x * self.calls if self.depends else x.tanh()

    x = normal(rng, 2, 3)
    with pytest.raises(ConversionError, match=r"Python attribute `calls`.*buffer.*second call"):
        load_model(zoo.Function(forward, calls=0, depends=True), x)
    with pytest.warns(ConversionWarning, match="Python attribute `calls`"):
        load_model(zoo.Function(forward, calls=0, depends=False), x)


def test_a_subclass_of_batch_norm_keeps_a_cumulative_average(rng):
    class Norm(nn.BatchNorm1d):
        pass

    source = randomize(nn.Sequential(Norm(4, momentum=None)), rng)
    with strictly():
        model = load_model(source, normal(rng, 3, 4))
    report = verify(source, normal(rng, 5, 4), model=model, train=True)
    assert report.ok, report
