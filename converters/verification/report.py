"""Compares two runs, and says where they part."""

import dataclasses
import difflib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from converters.model.display.tables import Tabular
from converters.verification.parameters import ParameterCounts
from converters.verification.results import Draw, Results, is_float
from fusedops.ragged import Ragged

_SLACK = 100
"""For gradients. Rounding flips a few ReLUs, and each of those moves a gradient by a whole term."""

_JUMP = 30
"""Rounding errors grow from layer to layer by less than this factor."""

_GAP = 50
"""Values that are this many times as large as all others are a mask."""

_SPREAD = 30
"""A tensor's scale is at most this many times its upper quartile."""

_COUNT = "number of parameters"


class RandomSite(NamedTuple):
    """What each side draws there, such as "dropout 0.1". None if it draws nothing."""

    layer: str
    source: str | None
    converted: str | None


@dataclasses.dataclass(frozen=True, repr=False)
class VerifyReport(Tabular):
    layers: dict[str, float]
    """The error of each layer that both sides have, in the order in which they finish."""
    outputs: list[float]
    gradients: dict[str, float]
    tolerance: float
    buffers: dict[str, float] = dataclasses.field(default_factory=dict)
    """After a step of training. A weight is here too if the forward pass writes to it."""
    random_sites: list[RandomSite] = dataclasses.field(default_factory=list)
    parameters: ParameterCounts | None = None
    """For a converted model whose source lists its parameters."""

    def _errors(self) -> dict[str, float]:
        outputs = {f"output {index}": error for index, error in enumerate(self.outputs)}
        return self.layers | outputs | {f"buffer {name}": error for name, error in self.buffers.items()}

    def _sites(self) -> dict[str, RandomSite]:
        sites = enumerate(self.random_sites)
        return {f"random site {index}" + f" in {site.layer}" * bool(site.layer): site for index, site in sites}

    @property
    def first_divergence(self) -> str | None:
        """The first random site, layer, output or buffer that is off; else the worst gradient, or else the count."""
        wrong = [name for name, site in self._sites().items() if site.source != site.converted]
        wrong += [name for name, error in self._errors().items() if error > self.tolerance]
        worst = max(self.gradients, key=self.gradients.__getitem__, default="")
        if not wrong and self.gradients.get(worst, 0) > _SLACK * self.tolerance:
            return f"gradient of {worst}"
        if not wrong and self.parameters and self.parameters.source != self.parameters.converted:
            return _COUNT
        return wrong[0] if wrong else None

    @property
    def ok(self) -> bool:
        return self.first_divergence is None

    def __bool__(self) -> bool:
        return self.ok

    @property
    def cause(self) -> Literal["rounding", "wrong layer"] | None:
        """What the first divergence looks like. Rounding creeps up, and a wrong layer's error appears at once."""
        if (name := self.first_divergence) is None:
            return None
        errors = self._errors()
        before = max((errors[other] for other in itertools.takewhile(name.__ne__, errors)), default=0)
        return "rounding" if errors.get(name, math.inf) <= _JUMP * before else "wrong layer"

    def _remark_on_jump(self) -> str:
        """A wrong layer can stay just within the tolerance, as attention with nearly uniform weights does."""
        before = 0.0
        for name, error in self.layers.items():
            if before and error > max(_JUMP * before, self.tolerance / 10):
                return (
                    f" But the error jumps at `{name}`, from {before:.0e} to {error:.0e}. Check that layer's options, "
                    "or verify again with other inputs."
                )
            before = max(before, error)
        return ""

    @property
    def verdict(self) -> str:
        if self.ok:
            counts = f"layers: {len(self.layers)}, outputs: {len(self.outputs)}, gradients: {len(self.gradients)}"
            if self.buffers or self.random_sites:
                counts += f", buffers: {len(self.buffers)}, random sites: {len(self.random_sites)}"
            return f"The model matches its source within {self.tolerance:.0e} ({counts}).{self._remark_on_jump()}"
        if self.parameters and self.first_divergence == _COUNT:
            theirs, ours = self.parameters
            return f"The results match, but the model has {ours:,} parameters, and its source {theirs:,}."
        if site := self._sites().get(str(self.first_divergence)):
            draws = f"The source draws {site.source or 'nothing'} there, and the model {site.converted or 'nothing'}."
            return f"The model first diverges from its source at `{self.first_divergence}`. {draws}"
        reasons = {
            "rounding": "The error has built up gradually, which looks like rounding.",
            "wrong layer": "The error appears at once, which looks like a wrong layer, or wrong code just before it.",
        }
        return f"The model first diverges from its source at `{self.first_divergence}`. {reasons[str(self.cause)]}"

    def _table(self) -> tuple[str, list[tuple[str, ...]]]:
        worst = sorted(self.gradients, key=self.gradients.__getitem__, reverse=True)[:5]
        errors = [(name, error, self.tolerance) for name, error in self._errors().items()]
        errors += [(f"gradient of {name}", self.gradients[name], _SLACK * self.tolerance) for name in worst]
        first = self.first_divergence
        rows = [
            (name, f"{error:.1e}", "first to diverge" if name == first else "differs" * (error > limit))
            for name, error, limit in errors
        ]
        for name, site in self._sites().items():
            remark = "" if site.source == site.converted else f"differs: the source has {site.source or 'nothing'}"
            rows.append((name, site.converted or "nothing", remark))
        if self.parameters:
            theirs, ours = self.parameters
            rows.append((_COUNT, f"{ours:,}", f"differs: the source has {theirs:,}" * (ours != theirs)))
        return self.verdict, [("Tensor", "Error", ""), *rows]


def _scale(magnitudes: np.ndarray) -> float:
    """The largest magnitude, leaving out huge values that stand apart from the rest, as masked logits do.

    Rounding errors follow the largest numbers that were added, so small values are not held to their own size.
    """
    smallest_scale = min(float(magnitudes.max(initial=0)), 1) or 1  # so probabilities count against the largest
    magnitudes = magnitudes[magnitudes > 0]
    # A mask may cover most of a tensor, so it is told by its values: nearly equal, and far above all others.
    while magnitudes.size and magnitudes.max() > _GAP:
        others = magnitudes[magnitudes < magnitudes.max() / 4]
        if not others.size or others.max() > magnitudes.max() / _GAP:
            break
        magnitudes = others
    if not magnitudes.size:
        return smallest_scale
    return max(smallest_scale, float(min(magnitudes.max(), _SPREAD * np.quantile(magnitudes, 0.75))))


def _error(ours: np.ndarray | None, theirs: np.ndarray | None) -> float:
    """The largest difference, relative to `_scale` or to a value beyond it. Infinities and NaNs must be the same."""
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return math.inf
    if not jnp.issubdtype(theirs.dtype, jnp.inexact):
        return 0.0 if np.array_equal(ours, theirs) else math.inf
    ours, theirs = (x.astype(complex if np.iscomplexobj(x) else float) for x in (ours, theirs))
    finite = np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True) or not np.isfinite(ours[finite]).all():
        return math.inf
    magnitudes = np.abs(theirs[finite])
    differences = np.abs(ours[finite] - theirs[finite])
    return float((differences / np.maximum(magnitudes, _scale(magnitudes))).max(initial=0))


def _layouts(x: np.ndarray, inputs: Sequence[Any]) -> Iterator[np.ndarray]:
    """As it is, with channels first, with time first, and as the rows of a LoD tensor."""
    yield x
    if x.ndim > 2:
        yield from (np.moveaxis(x, -1, 1), x.swapaxes(0, 1))
    yield from (x[np.ravel(i.mask)] for i in inputs if isinstance(i, Ragged) and x.shape[:1] == (i.mask.size,))


def _gradient_errors(ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray]) -> dict[str, float]:
    """A gradient that is zero but for rounding, as that of the keys' bias is, is measured against the others."""

    def size(x: np.ndarray) -> float:
        values = np.ravel(np.abs(x) if np.iscomplexobj(x) else x, order="K")
        return math.sqrt(np.einsum("i,i", values, values, dtype=float) / max(x.size, 1))  # it makes no wider copy

    sizes = {name: size(x) for name, x in theirs.items() if name in ours and np.isfinite(x).all()}
    floor = 1e-3 * max(sizes.values(), default=0) or 1
    return {
        name: size(ours[name] - theirs[name]) / max(sizes[name], floor)
        if ours[name].shape == theirs[name].shape and np.isfinite(ours[name]).all()
        else math.inf
        for name in sizes
    }


def _pair_draws(ours: Sequence[Draw], theirs: Sequence[Draw]) -> Iterator[RandomSite]:
    """By their order, since a script does not tell in which layer it draws."""
    matcher = difflib.SequenceMatcher(None, list(map(str, ours)), list(map(str, theirs)), autojunk=False)
    for _, start, end, their_start, their_end in matcher.get_opcodes():
        for own, other in itertools.zip_longest(ours[start:end], theirs[their_start:their_end]):
            layer = (other and other.layer) or (own and own.layer) or ""
            yield RandomSite(layer, other and str(other), own and str(own))


def compare(
    ours: Results, theirs: Results, inputs: Sequence[Any], tolerance: float | None, is_recorded: bool
) -> VerifyReport:
    """A layer's first result in the source is looked for among ours, which may be more and lie otherwise."""
    layers = {}
    for (path, call), returned in ours.layers.items():
        for wanted in theirs.layers.get((path, call), [])[:1]:
            fitting = (x for y in returned for x in _layouts(y, inputs) if x.shape == wanted.shape)
            if errors := [_error(x, wanted) for x in fitting]:
                layers[path if call == 1 else f"{path} (call {call})"] = min(errors)
            elif is_recorded and returned:  # the user asked for this one
                layers[path] = math.inf
    outputs = list(itertools.starmap(_error, itertools.zip_longest(ours.outputs, theirs.outputs)))
    if tolerance is None:
        layer_results = (*ours.layers.values(), *theirs.layers.values(), theirs.gradients.values())
        floats = filter(is_float, itertools.chain(ours.outputs, theirs.outputs, *layer_results))
        tolerance = max([1e-4, *(8 * float(jnp.finfo(x.dtype).eps) for x in floats)])
    buffers = {name: _error(ours.state[name], value) for name, value in theirs.state.items() if name in ours.state}
    gradients = _gradient_errors(ours.gradients, theirs.gradients)
    return VerifyReport(layers, outputs, gradients, tolerance, buffers, list(_pair_draws(ours.draws, theirs.draws)))
