"""A converted model is ordinary Flax."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from capturing import assert_learns_alike, assert_same, census, convert, expected
from flax import nnx
from parity import assert_close, normal, randomize, to_numpy

from converters import ConversionError, export_weights, load_model, load_weights, save_model
from fusedops import BatchNorm, StaticBatchNorm
from fusedops.kernels import native

zoo = pytest.importorskip("zoo", exc_type=ModuleNotFoundError)
each_form = pytest.mark.parametrize("form", ["traced", "scripted", "exported"])


@pytest.fixture
def source(torch, rng):
    return randomize(zoo.ConvNet(), rng).eval()


@pytest.fixture
def x(rng):
    return normal(rng, 3, 3, 12, 9)


@each_form
@pytest.mark.slow
def test_submodules_can_be_called_and_replaced(source, x, rng, form):
    model, inner = convert(source, [x], form), normal(rng, 2, 4, 5, 6)
    assert_same(source.blocks[1], model.blocks[1], inner)
    assert_same(source.blocks, model.blocks, inner)
    assert type(model.fc) is nnx.Linear
    assert type(model.blocks[0].bn) is BatchNorm

    features = convert(source, [x], form, outputs="drop")(x)
    model.fc = nnx.Linear(12, 7, rngs=nnx.Rngs(0))
    assert_close(nnx.jit(lambda model: model(x))(model), model.fc(features))
    with pytest.warns(UserWarning, match=r"never calls 'classifier'.*'fc'"):
        model.classifier = nnx.Linear(12, 7, rngs=nnx.Rngs(0))


def test_prints_as_a_tree(source, x):
    lines = str(convert(source, [x], "traced")).splitlines()
    assert lines[0] == f"ConvNet, {sum(p.numel() for p in source.parameters())} parameters"
    assert lines[2:4] == ["├─ blocks: Sequential", "│  ├─ 0: Block"]
    assert lines[-2] == "└─ fc: Linear(12, 5)"


@pytest.mark.slow
def test_filters_train_a_part(source, x):
    model = convert(source, [x], "traced")
    head, before = nnx.All(nnx.Param, nnx.PathContains("fc")), nnx.clone(model)
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=head)
    optimizer.update(model, nnx.grad(lambda model: model(x).sum(), argnums=nnx.DiffState(0, head))(model))
    same = jax.tree.map(
        np.array_equal, *(nnx.to_pure_dict(nnx.state(each, nnx.Not(nnx.RngState))) for each in (model, before))
    )
    assert same.pop("fc") == {"kernel": False, "bias": False}
    assert jax.tree.all(same)


@each_form
def test_outputs_gives_inner_tensors(torch, source, x, form):
    with torch.no_grad():
        stem = source.stem(torch.tensor(x))
        block = source.blocks[0](torch.nn.functional.max_pool2d(stem, 2))
    assert_same(lambda x: (block, stem), convert(source, [x], form, outputs=["blocks.0", "stem"]), x)
    with pytest.raises(ConversionError, match=r"'block\.0'.*'blocks\.0'"):
        convert(source, [x], form, outputs="block.0")


class Detector(zoo.nn.Module):
    """An operator that is not supported follows each head."""

    def __init__(self):
        super().__init__()
        self.first, self.after, self.second = zoo.nn.Linear(3, 4), zoo.nn.Linear(4, 2), zoo.nn.Linear(3, 5)

    def forward(self, x):
        first = self.after(zoo.torch.special.airy_ai(self.first(x)))
        return first, zoo.torch.special.airy_ai(self.second(x))


@each_form
def test_outputs_leaves_out_what_it_does_not_need(rng, form):
    source, x = zoo.nn.Sequential(zoo.nn.Tanh(), Detector()).eval(), normal(rng, 2, 3)
    with pytest.raises(ConversionError, match="airy_ai"):
        convert(source, [x], form, outputs="1.after")
    assert_same(lambda x: source[1].second(x.tanh()), convert(source, [x], form, outputs="1.second"), x)


@pytest.mark.parametrize(
    ("form", "fuse"), [("traced", True), ("scripted", True), ("exported", True), ("traced", False)]
)
@pytest.mark.parametrize("recorded_in_training", [False, True])
def test_training_mode_follows_pytorch(source, x, form, fuse, recorded_in_training):
    start = {name: tensor.clone() for name, tensor in source.state_dict().items()}
    model = convert(source.train(recorded_in_training), [x], form, fuse=fuse)
    if not recorded_in_training:  # otherwise recording has moved the statistics
        assert_same(source, model, x)
        source.load_state_dict(start)
    block = model.blocks[0].bn
    for theirs, ours in zip(source.blocks, model.blocks, strict=True):
        stats = (ours.bn.mean, ours.bn.var) if fuse else (ours.bn.running_mean, ours.bn.running_var)
        assert all(type(stat) is nnx.BatchStat for stat in stats)
        for tensor, stat in zip((theirs.bn.running_mean, theirs.bn.running_var), stats, strict=True):
            tensor.copy_(tensor.new_tensor(np.array(stat[...])))
    assert block.use_running_average
    model.train()
    source, model = assert_learns_alike(source.train(), model, x)
    model.eval()
    assert_same(source.eval(), model, x)


def test_static_batchnorm_keeps_the_statistics(source, x):
    model = convert(source, [x], "traced", static_batchnorm=True)
    model.train()
    assert type(model.blocks[0].bn) is StaticBatchNorm
    assert_learns_alike(source, model, x)


@each_form
def test_dropout_runs_at_the_recorded_rate(torch, form):
    source, x = torch.nn.Sequential(torch.nn.Dropout(0.25), torch.nn.ReLU()).eval(), np.ones((200, 100), np.float32)
    model, run = convert(source, [x], form), nnx.jit(lambda model: model(x))
    assert_close(run(model), x)
    model.train()
    first, second = run(model), run(model)
    assert_close(np.unique(first), np.array([0, 4 / 3]))
    assert abs((first == 0).mean() - 0.25) < 0.02
    assert (first != second).any()
    assert_close(run(nnx.view(model, deterministic=True)), x)


@pytest.mark.slow
def test_a_live_module_tells_the_dropout_inside_attention(torch, rng):
    source = zoo.Encoder(dropout=0.2)
    model = convert(source, [normal(rng, 2, 5, 8), np.zeros((2, 5), bool)], "live")
    assert model.encoder.layers[1].self_attn.dropout_rate == model.encoder.layers[1].dropout2.rate == 0.2
    assert all(module.training for module in source.modules())


def products(function, *args):
    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from walk(inner)

    equations = walk(jax.make_jaxpr(function)(*args).jaxpr)
    names = "dot_general", "conv_general_dilated"
    return [e for e in equations if e.primitive.name in names or isinstance(e.params.get("kernel"), native.Linear)]


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("name", ["ConvNet", "Tagger", "Encoder"])
def test_dtype_and_precision_reach_every_product(torch, rng, x, name, fuse):
    inputs = {"ConvNet": [x], "Tagger": [rng.integers(11, size=(2, 5))]}.get(name)
    inputs = inputs or [normal(rng, 2, 5, 8), np.zeros((2, 5), bool)]
    source = getattr(zoo, name)().eval()
    model = convert(source, inputs, "traced", dtype=jnp.bfloat16, precision="high", fuse=fuse)
    found = products(lambda model: model(*inputs), model)
    assert {variable.aval.dtype.name for equation in found for variable in equation.invars[:2]} == {"bfloat16"}
    precisions = {e.params["kernel"].precision if "kernel" in e.params else e.params["precision"][0] for e in found}
    assert set(map(jax.lax.Precision, precisions)) == {jax.lax.Precision.HIGH}
    assert {param.dtype.name for param in jax.tree.leaves(nnx.state(model, nnx.Param))} == {"float32"}
    assert_same(source, model, *inputs, tolerance=0.1)


@pytest.mark.parametrize("form", ["traced", "frozen", "exported"])
@pytest.mark.slow
def test_no_weight_is_baked_into_the_program(torch, rng, form):
    source, ids = zoo.Tagger().eval(), rng.integers(11, size=(2, 5))
    model = convert(source, [ids], form)
    graphdef, state = nnx.split(model)
    assert not jax.make_jaxpr(lambda state, ids: nnx.merge(graphdef, state)(ids))(state, ids).consts
    sizes = [param.size for param in jax.tree.leaves(nnx.state(model, nnx.Param))]
    assert sum(sizes) == sum(p.numel() for p in source.parameters())  # the tied table counts once


def test_the_padding_row_stays_untrained(torch):
    ids = np.array([[1, 2, 3]])
    model = convert(torch.nn.Sequential(torch.nn.Embedding(5, 4, padding_idx=2)), [ids], "traced")
    (gradient,) = jax.tree.leaves(nnx.grad(lambda model: model(ids).sum())(model))
    assert gradient.any(1).tolist() == [False, True, False, True, False]


def test_functional_batch_norm(torch, rng):
    def normalize(self, x, mean, var):
        batch_norm = torch.nn.functional.batch_norm
        return batch_norm(x, self.mean, self.var, self.weight), batch_norm(x, mean, var)

    source = zoo.Function(normalize, weight=torch.nn.Parameter(torch.rand(4)), mean=torch.rand(4), var=torch.rand(4))
    inputs = normal(rng, 2, 4, 3), normal(rng, 4), rng.uniform(1, 2, 4).astype(np.float32)
    for form in ("traced", "exported"):
        model = convert(source, inputs, form)
        assert (type(model.weight), len(model)) == (nnx.Param, 0)
        model.train()
        assert_same(source, model, *inputs)


def test_a_scripted_model_keeps_its_state_and_methods(torch, rng):
    source, xs = randomize(zoo.Accumulator(), rng), normal(rng, 4, 2, 3)
    model, step = convert(source, [], "scripted"), nnx.jit(lambda model, x: model(x, gain=2.0))
    for x in xs:
        assert_close(step(model, x), to_numpy(source(torch.tensor(x), 2.0)))
    model.reset()
    source.reset()
    assert_same(source, model, xs[0, :1])
    assert_close(nnx.jit(lambda model: model.run(xs))(model), expected(source.run, xs))
    with pytest.raises(ValueError, match="expected 3 features, got 5"):
        model(normal(rng, 2, 5))


@pytest.mark.parametrize("form", ["traced", "live"])
def test_odd_layer_names_work_and_print_as_text(torch, rng, tmp_path, form):
    names = ["class", "7", "dtype", "rngs", "_kind", "iter_modules", "[bold]<b>$x$", "a b", "self"]
    names += ["größe"] * (form == "live")  # TorchScript garbles this one, and cannot read it back
    source, x = torch.nn.Sequential(), normal(rng, 2, 3)
    for name in names:
        source.add_module(name, torch.nn.Linear(3, 3))
    save_model(convert(source, [x], form), tmp_path)
    model = load_model(tmp_path)
    assert_learns_alike(source, model, x)
    assert export_weights(model, "torch").keys() == source.state_dict().keys()
    assert all(name in str(model) for name in names)
    assert "[bold]&lt;b&gt;" in model._repr_html_()


@pytest.mark.parametrize("form", ["traced", "exported", "live"])
@pytest.mark.parametrize("names", ["012345", "uvwxyz"])
def test_items_are_the_source_s(torch, rng, form, names):
    nn = torch.nn
    layers = nn.Linear(3, 4), nn.ReLU(), nn.Identity(), nn.Linear(4, 5), nn.Dropout(), nn.Linear(5, 6)
    source, x = nn.Sequential(collections.OrderedDict(zip(names, layers, strict=True))).eval(), normal(rng, 2, 3)
    model = convert(source, [x], form)
    assert [model[index] for index in range(6)] == [model[name] for name in names] == list(model)
    assert (model[-3].out_features, model[-1].out_features) == (5, 6)
    model[5] = nnx.Linear(5, 7, rngs=nnx.Rngs(0))
    assert model(x).shape == (2, 7)


def test_an_export_in_training_mode_follows_eval_or_warns(torch, rng):
    def attend(self, x):
        return self.attention(x, x, x, need_weights=False)[0]

    source, x = zoo.Function(attend, attention=torch.nn.MultiheadAttention(4, 2, 0.5)), normal(rng, 3, 2, 4)
    model = convert(source, [x], "exported")
    assert_same(source.eval(), model, x)
    with pytest.warns(UserWarning, match="stay on after `eval"):
        convert(zoo.Function(lambda self, x: torch.nn.functional.dropout(x, 0.5, self.training)), [x], "exported")


def test_instance_norm_with_statistics_follows_the_modes(torch, rng):
    source, x = randomize(torch.nn.InstanceNorm1d(3, track_running_stats=True), rng).eval(), normal(rng, 2, 3, 5)
    model = convert(torch.nn.Sequential(source).eval(), [x], "traced")
    for mode in ("eval", "train", "eval"):
        getattr(model, mode)()
        assert_same(getattr(source, mode)(), model, x)


def test_a_cumulative_average_is_pointed_out(torch, rng):
    with pytest.warns(UserWarning, match="statistics will not move"):
        convert(torch.nn.Sequential(torch.nn.BatchNorm1d(3, momentum=None)).eval(), [normal(rng, 2, 3)], "traced")


def test_handwritten_attention_keeps_its_layers(torch, rng):
    def by_heads(self, x):
        q, k, v = (layer(x).unflatten(-1, (2, 4)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return (self.drop((q @ k.transpose(2, 3) / 2).softmax(-1)) @ v).transpose(1, 2).flatten(2)

    linears = {name: torch.nn.Linear(8, 8) for name in "qkv"}
    source, x = zoo.Function(by_heads, drop=torch.nn.Dropout(0.3), **linears).eval(), normal(rng, 3, 5, 8)
    model = convert(source, [x], "traced")
    assert (model.drop.rate, census(model)["Linear"]) == (0.3, 3)
    load_weights(model, randomize(source, rng).state_dict())
    assert_same(source, model, x)

    source.drop.p = 0.0
    model = convert(source, [x], "traced")
    model.drop.rate = 0.3
    model.train()
    run = nnx.jit(lambda model: model(x))
    assert (run(model) != run(model)).any()
