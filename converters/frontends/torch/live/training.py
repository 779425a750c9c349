"""Exports a live module in training mode too, and merges that into what eval mode gave."""

from typing import Any, NamedTuple

import torch

from converters.common.caveats import Caveat
from converters.common.errors import ConversionError
from converters.frontends.observing import HOST_RANDOMNESS, noting_python_state
from converters.frontends.pairing import TrainingFailure
from converters.frontends.torch.exported import ExportedModel
from converters.frontends.torch.exported_training import add_training
from converters.frontends.torch.live.assumptions import add_conditions, checked_export
from converters.frontends.torch.live.caches import find_caches
from converters.frontends.torch.live.exporting import Export, cause_of, left_as_it_was, modules_of, serialize
from converters.frontends.torch.live.observer import Observer, Progress, has_known_training, is_batch_norm
from converters.frontends.torch.live.small_sizes import wrong_sizes
from converters.frontends.torch.live.trials import ForbiddingWrites, WeightWritten

_MOST_ATTEMPTS = 8

_KNOWN_MODES = ("torch.nn.modules.module", "transformers.modeling_utils")
"""The `train` and `eval` from these files change only the modules' own attributes. Another's might change anything."""

_MODE_FLAGS = ("training", "_kernels_mode")
"""In the second, transformers notes for which mode it has chosen its kernels."""


class Training(NamedTuple):
    export: Export | None
    """None if it failed altogether."""
    modes: dict[str, bool]
    """Each module's `training` after the model's `train()`, which a model may override."""
    frozen: set[str]
    caveats: list[Caveat]

    @property
    def is_captured(self) -> bool:
        return self.export is not None


def modes_change_weights(module: Any) -> bool:
    """Low-rank adapters may merge into their weights in `eval()`. This stops at the first write, before it happens."""
    try:
        with left_as_it_was(module), ForbiddingWrites([*module.parameters(), *module.buffers()]):
            module.eval()
            module.train()
    except WeightWritten:
        return True
    return False


def _frozen_weights(module: Any) -> set[str]:
    return {name for name, weight in module.named_parameters(remove_duplicate=False) if not weight.requires_grad}


def without_training(module: Any) -> Training:
    """For a module whose two modes cannot share their weights."""
    frozen = _frozen_weights(module)
    failure = TrainingFailure("its `train()` changes its weights", "")
    return Training(None, dict.fromkeys(modules_of(module), True), frozen, [failure.caveat(("",))])


def capture_training(module: Any, evaluated: Export, model: ExportedModel, progress: Progress) -> Training:
    """A module whose training cannot be captured is held in eval mode for the next attempt, so the rest is kept."""
    modules = modules_of(module)
    with left_as_it_was(module):
        module.train()
        modes = {path: inner.training for path, inner in modules.items()}
        frozen = _frozen_weights(module)
    held: set[str] = set()
    caveats: list[Caveat] = []
    failure = TrainingFailure("it cannot be exported", None)
    for _ in range(_MOST_ATTEMPTS if evaluated.is_observed else 0):
        try:
            trained, norms = _export_holding(held, module, evaluated, progress)
            contents = without_weights(trained)
            add_conditions(contents, trained)
            add_training(model, contents, held | norms)
            return Training(trained, modes, frozen, caveats + trained.caveats)
        except TrainingFailure as error:
            failure = error
        if failure.path is None or not (more := _more_to_hold(failure.path, modules, held)):
            break
        held |= more
        caveats.append(failure.caveat(tuple(path for path in modules if path in more)))
    return Training(None, modes, frozen, [failure.caveat((failure.path or "",)), failure.caveat(("",))])


def _export_holding(held: set[str], module: Any, evaluated: Export, progress: Progress) -> tuple[Export, set[str]]:
    """Also returns the modules that would have trained, but were exported in eval mode."""
    modules = modules_of(module)
    observer = Observer(modules, progress, bounds_sizes=False)
    failure = None
    with left_as_it_was(module):
        module.train()
        for path in held:
            modules[path].training = False
        norms = _hold_batch_norms(modules)
        try:
            if _is_same_in_training(module, evaluated):
                norms |= {path for path, inner in modules.items() if has_known_training(inner) and inner.training}
                sizes = wrong_sizes(module, evaluated, find_caches(module, evaluated.example))
                return evaluated._replace(caveats=[], wrong_sizes=sizes), norms
            trained = checked_export(module, evaluated.example, observer, find_caches(module, evaluated.example))
        except ConversionError:
            raise
        except Exception as error:
            failure = TrainingFailure(cause_of(error), None if observer.has_returned else observer.running[-1])
    # Such a draw may be the very cause of an error. One that eval mode makes too has a warning of its own.
    if drew := [path for path in observer.drew if path not in held or path not in evaluated.drew]:
        raise TrainingFailure(HOST_RANDOMNESS, drew[0])
    if failure:
        raise failure
    return trained, norms


def _is_same_in_training(module: Any, evaluated: Export) -> bool:
    """Whether a second export would repeat the first, because only batch norms and dropout have read their modes."""

    def has_plain_mode(inner: Any) -> bool:
        is_known = all(getattr(method, "__module__", "") in _KNOWN_MODES for method in (inner.train, inner.eval))
        return is_known and "training" in vars(inner) and not hasattr(type(inner), "training")

    if evaluated.uses_modes or evaluated.drew or not all(map(has_plain_mode, module.modules())):
        return False
    changes: list[Caveat] = []
    with left_as_it_was(module) as modules:
        module.eval()
        with noting_python_state(modules, lambda _, name: name in _MODE_FLAGS, changes):
            module.train()
    return not changes


def _hold_batch_norms(modules: Any) -> set[str]:
    """What PyTorch's batch norm does in training is known, and exporting that would fail for a batch of one.

    So each runs in eval mode. The result fills with those that would have trained, since `forward` may call `eval()`.
    """
    would_train = set[str]()

    def hold(norm: Any, args: tuple) -> None:
        if norm.training:
            would_train.update(path for path, other in modules.items() if other is norm)
            norm.training = False

    for inner in modules.values():
        if is_batch_norm(inner):
            inner.register_forward_pre_hook(hold)
    return would_train


def without_weights(exported: Export) -> Any:
    """The program as its file would have it. The weights have been written once already, with eval mode's."""
    weights = exported.program.state_dict
    for name, weight in weights.items():
        weights[name] = torch.nn.Parameter(torch.empty(0)) if isinstance(weight, torch.nn.Parameter) else torch.empty(0)
    try:
        return serialize(exported.program, exported.hidden_weights).contents
    except ConversionError as error:
        raise TrainingFailure(f"its export cannot be written ({error.__cause__})", None) from error


def _more_to_hold(path: str, modules: Any, held: set[str]) -> set[str]:
    """First the module and all of its class. If that was not enough, it has read the mode of one below it."""
    if path not in held:
        return {other for other, module in modules.items() if type(module) is type(modules[path])} - held
    return {other for other in modules if not path or other.startswith(f"{path}.")} - held
