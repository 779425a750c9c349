"""Converts the samples with which PyTorch tests its own operators, and compares values and gradients.

    python tests/ops/op_db.py                    # all of them
    python tests/ops/op_db.py --match linalg     # some entries
    python tests/ops/op_db.py --samples 3 --form decomposed --dtype int64

The samples are written to model files, so they take the same way as a user's model. Without `--form` and `--dtype`,
each entry's result is stored in op_db.json, from which docs/supported.md takes its counts.
"""

import argparse
import collections
import contextlib
import gc
import itertools
import json
import os
import random
import re
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch.utils import _pytree as pytree

import converters
from converters.formats import arrays
from converters.model.interface import graphs_of
from converters.ops.dtypes import narrow
from converters.ops.registry import pure_form

with mock.patch("torch.backends.disable_global_flags"):  # importing this would freeze them for every later test
    from torch.testing._internal import common_methods_invocations

RESULTS = Path(__file__).with_suffix(".json")

RELATIVE, ABSOLUTE = 1e-4, 1e-5
"""The second is multiplied by the largest magnitude in the result, if that is above one."""

CALLS_IN_A_MODEL = 12
"""Loading and compiling one model for each sample would take several times as long."""

# PyTorch's wrapper restores the generator after a random operator, which would hide that it has drawn.
common_methods_invocations.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)

ENTRIES = {entry.full_name: entry for entry in common_methods_invocations.op_db}
UNINITIALIZED = re.compile(r"(new_)?empty.*|resize(_as)?_")
UP_TO_SIGNS = {"svd", "linalg.svd", "linalg.eigh"}
"""Their vectors may point either way. Each sample has a function that removes this freedom."""
FAULTY_GRADIENTS = {
    "as_strided_scatter": slice(1, None),  # PyTorch gives the first input the gradient of the part that is replaced
    "nn.functional.linear_cross_entropy.chunked": slice(2),  # it gives soft targets none, unlike the plain form
    "nn.functional.linear_cross_entropy.chunked_none": slice(2),
}
"""Where PyTorch's own gradient is not the derivative: the floating-point inputs whose gradients can be compared."""


class Outcome(NamedTuple):
    status: str
    """One of these:

    - "equal": values and gradients agree.
    - "random": shapes and dtypes agree, and the values are drawn or uninitialised.
    - "refused": `load_model` says that it is not supported.
    - "no file": PyTorch cannot record the call, or its result is no dense tensor.
    - "wrong": anything else, including a refusal that comes only when the model is called.
    """
    detail: str = ""
    operators: frozenset[str] = frozenset()


class Call:
    """One sample, as a function of its tensors. All its other arguments are constant."""

    def __init__(self, entry, sample):
        self.entry, self.sample = entry, sample
        self.leaves, self.nesting = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

    def inputs(self):
        """Fresh and laid out row by row, as JAX's arrays are."""
        tensors = filter(torch.is_tensor, self.leaves)
        return [x.detach().resolve_conj().clone(memory_format=torch.contiguous_format) for x in tensors]

    def __call__(self, inputs):
        remaining = (x.clone() for x in inputs)  # some operators write to their inputs
        leaves = [next(remaining) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.nesting)
        if self.entry.full_name == "linalg.pinv.hermitian":  # its samples are not Hermitian, as its gradient needs
            first = first + first.mH
        result = self.entry.op(first, *args, **kwargs)
        if self.entry.name in UP_TO_SIGNS:
            result = self.sample.output_process_fn_grad(result)
        return [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]


class Calls(torch.nn.Module):
    """A model that takes the tensors of all its calls, and returns all their results."""

    def __init__(self, calls):
        super().__init__()
        self.calls, self.counts = calls, [len(call.inputs()) for call in calls]

    def inputs(self):
        return tuple(x for call in self.calls for x in call.inputs())

    def forward(self, *inputs):
        parts = zip(self.calls, cut(inputs, self.counts), strict=True)
        return tuple(y for call, part in parts for y in call(part))


class Expected(NamedTuple):
    """What PyTorch computes for one call."""

    outputs: list[np.ndarray]
    is_random: bool
    cotangents: dict[int, np.ndarray]
    """For the outputs that have a gradient."""
    gradients: dict[int, np.ndarray]
    """For the inputs that get one."""
    has_finite_inputs: bool = True


def cut(items, counts):
    remaining = iter(items)
    return [list(itertools.islice(remaining, count)) for count in counts]


def to_numpy(tensor):
    return narrow(arrays.to_numpy(tensor.resolve_conj().resolve_neg()), "A tensor")


def calls_of(entry, most=None, dtype=None, seed=0):
    """By the samples' numbers. Without a `dtype`, they are in float32 if the operator takes that."""
    preferred = [dtype] if dtype else [torch.float32, torch.int64, torch.complex64]
    dtype = next((dtype for dtype in preferred if dtype in entry.supported_dtypes("cpu")), None)
    samples = list(enumerate(entry.sample_inputs("cpu", dtype))) if dtype else []
    if most is not None:
        samples = random.Random(seed).sample(samples, min(most, len(samples)))
    return {number: Call(entry, sample) for number, sample in samples}


def draw_cotangent(y, rng):
    real, imaginary = rng.uniform(-1, 1, (2, *y.shape))
    return np.asarray(real + 1j * imaginary if y.dtype.kind == "c" else real).astype(y.dtype)


def run_theirs(call, in_double=False):
    def fresh_inputs():
        return [x.double() if in_double and x.dtype == torch.float32 else x for x in call.inputs()]

    before = torch.get_rng_state()
    outputs = list(map(to_numpy, call(fresh_inputs())))
    if not torch.equal(before, torch.get_rng_state()) or UNINITIALIZED.fullmatch(call.entry.name):
        return Expected(outputs, is_random=True, cotangents={}, gradients={})

    # Some inputs, such as a loss's weights, must not require a gradient. They come last, so try with ever fewer.
    fractional = [i for i, x in enumerate(call.inputs()) if x.is_floating_point() or x.is_complex()]
    if call.entry.full_name in FAULTY_GRADIENTS:
        fractional = fractional[FAULTY_GRADIENTS[call.entry.full_name]]
    for count in range(len(fractional), 0, -1):
        inputs, rng = fresh_inputs(), np.random.default_rng(0)
        varied = {i: inputs[i].requires_grad_() for i in fractional[:count]}
        try:
            results = call(inputs)
            cotangents = {i: draw_cotangent(outputs[i], rng) for i, y in enumerate(results) if y.requires_grad}
            loss = sum((results[i] * torch.tensor(c)).real.sum() for i, c in cotangents.items())
            found = torch.autograd.grad(loss, list(varied.values()), materialize_grads=True)
        except (RuntimeError, TypeError):
            continue
        # JAX's gradient for a complex input is the conjugate of PyTorch's.
        gradients = {i: to_numpy(gradient.to_dense()).conj() for i, gradient in zip(varied, found, strict=True)}
        is_finite = all(x.isfinite().all() for x in inputs)
        return Expected(
            outputs, is_random=False, cotangents=cotangents, gradients=gradients, has_finite_inputs=is_finite
        )
    return Expected(outputs, is_random=False, cotangents={}, gradients={})


def write_file(module, form, folder):
    if form == "traced":
        torch.jit.trace(module, module.inputs(), check_trace=False).save(folder / "calls.pt")
        return folder / "calls.pt"
    program = torch.export.export(module, module.inputs())
    torch.export.save(program.run_decompositions() if form == "decomposed" else program, folder / "calls.pt2")
    return folder / "calls.pt2"


def run_ours(model, calls, expected):
    """The gradients and the outputs of each call, and whether they could be computed under `jit`."""
    graph, state = nnx.split(model)

    def loss(varied, inputs):
        given = [chosen.get(i, x) for chosen, part in zip(varied, inputs, strict=True) for i, x in enumerate(part)]
        outputs = cut(nnx.merge(graph, state, copy=True)(*given), [len(wanted.outputs) for wanted in expected])
        total = 0.0
        for ys, wanted in zip(outputs, expected, strict=True):
            total += sum((ys[i] * c).real.sum() for i, c in wanted.cotangents.items() if ys[i].shape == c.shape)
        return total, outputs

    def run(inputs):
        varied = [{i: part[i] for i in wanted.gradients} for part, wanted in zip(inputs, expected, strict=True)]
        return jax.grad(loss, has_aux=True)(varied, inputs)

    inputs = [list(map(to_numpy, call.inputs())) for call in calls]
    try:
        return *jax.jit(run)(inputs), True
    except converters.ConversionError as error:
        if "`jit`" not in str(error):
            raise
    return *run(jax.device_put(inputs)), False


def assert_close(actual, expected, what):
    if not jnp.issubdtype(expected.dtype, jnp.inexact):
        np.testing.assert_array_equal(actual, expected, err_msg=what)
        return
    actual, expected = (np.asarray(x).astype(np.result_type(np.float32, x.dtype)) for x in (actual, expected))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, RELATIVE, ABSOLUTE * scale, err_msg=what)


def compare(gradients, outputs, expected):
    try:
        ours, theirs = ([(y.shape, y.dtype.name) for y in side] for side in (outputs, expected.outputs))
        assert ours == theirs, f"got {ours}, expected {theirs}"
        if expected.is_random:
            return Outcome("random")
        for index, output in enumerate(expected.outputs):
            assert_close(outputs[index], output, f"output {index}")
        for index, gradient in expected.gradients.items():
            # An input that is NaN or infinite leaves some derivatives undefined. There ours may be a number.
            is_undefined = np.isnan(gradient) & (not expected.has_finite_inputs)
            assert_close(np.where(is_undefined, gradient, gradients[index]), gradient, f"gradient {index}")
    except AssertionError as error:
        return Outcome("wrong", summary(error))
    return Outcome("equal")


def judge(call, gradients, outputs, expected):
    """Where rounding matters, PyTorch's result in single precision may be further from the truth than ours is."""
    outcome = compare(gradients, outputs, expected)
    if outcome.status == "wrong":
        with contextlib.suppress(RuntimeError):  # it has no kernel for doubles
            if compare(gradients, outputs, run_theirs(call, in_double=True)).status == "equal":
                return Outcome("equal", "in double precision only")
    return outcome


def summary(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def check(calls, folder, form="traced"):
    """An outcome for each call. They share one model, unless that fails as a whole."""
    status = "no file"
    try:
        expected = list(map(run_theirs, calls))
        file = write_file(Calls(calls).eval(), form, folder)  # so that dropout which is on stays on
        status = "refused"
        model = converters.load_model(file)
        status = "wrong"
        gradients, outputs, is_compiled = run_ours(model, calls, expected)
    except Exception as error:
        if len(calls) > 1:
            return [outcome for call in calls for outcome in check([call], folder, form)]
        if status == "refused" and "not supported" not in str(error):
            status = "wrong"
        return [Outcome(status, summary(error))]

    operators = frozenset(pure_form(node.op) for graph in graphs_of(model).values() for node in graph.walk())
    note = "" if is_compiled else "outside jit"
    outcomes = map(judge, calls, gradients, outputs, expected)
    return [found._replace(detail=found.detail or note, operators=operators) for found in outcomes]


def check_entry(name, options, folder):
    numbered = calls_of(ENTRIES[name], options.samples, options.dtype and getattr(torch, options.dtype))
    calls, outcomes = list(numbered.values()), []
    for start in range(0, len(calls), CALLS_IN_A_MODEL):
        outcomes += check(calls[start : start + CALLS_IN_A_MODEL], folder, options.form)

    print(f"{name}: {tally(outcomes)}", flush=True)
    remarks = collections.defaultdict(list)
    for number, outcome in zip(numbered, outcomes, strict=True):
        if outcome.detail:
            remarks[outcome.status, outcome.detail[:80]].append((number, outcome.detail))
    for (status, _), found in list(remarks.items())[:3]:
        print(f"    {status} at {[number for number, _ in found[:5]]}: {found[0][1]}", flush=True)
    return outcomes


def tally(outcomes):
    counts = collections.Counter(outcome.status for outcome in outcomes)
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def store(name, outcomes):
    """Keeps one line for each entry: how many samples had each outcome, and the operators that they reached."""
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    operators = frozenset().union(*(outcome.operators for outcome in outcomes if outcome.status != "wrong"))
    counts = collections.Counter(outcome.status for outcome in outcomes)
    if left_out := len(calls_of(ENTRIES[name])) - len(outcomes):
        if name in results:  # a part of the samples does not replace a result
            return
        counts["not run"] = left_out
    results[name] = {**counts, "operators": " ".join(sorted(operators - {"clone", "identity"}))}
    lines = (f"{json.dumps(name)}: {json.dumps(results[name])}" for name in sorted(results))
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--match", default="", help="only the entries whose names have this regular expression")
    parser.add_argument("--samples", type=int, help="at most so many of each entry")
    parser.add_argument("--form", choices=("traced", "exported", "decomposed"), default="traced")
    parser.add_argument("--dtype", choices=("float32", "int64", "bool", "complex64"))
    options = parser.parse_args()
    is_standard = (options.form, options.dtype) == ("traced", None)

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_default_matmul_precision", "highest")
    # Compiling is most of the time, so it is made as quick as in the other tests.
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"
    gc.freeze()

    names, every = [name for name in ENTRIES if re.search(options.match, name)], []
    with tempfile.TemporaryDirectory() as folder:
        for count, name in enumerate(names, 1):
            every += (outcomes := check_entry(name, options, Path(folder)))
            if is_standard:
                store(name, outcomes)
            if count % 20 == 0:
                jax.clear_caches()
    print(f"{len(names)} entries: {tally(every)}")
    return int(any(outcome.status == "wrong" for outcome in every))


if __name__ == "__main__":
    sys.exit(main())
