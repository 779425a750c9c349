"""Checks models in forked processes, so that the libraries are imported once and no model can stop the survey."""

import gc
import multiprocessing
import resource
import time
import traceback

import torch
from checking import Unclear, Wrong, check
from libraries import NotBuilt

from converters import ConversionError

_SECONDS_TO_BUILD, _SECONDS_TO_CHECK, _MOST_BYTES = 8, 60, 6 * 2**30
"""The seconds are those of the processor, so a busy machine gets the same results."""

_MODELS_PER_WORKER = 30
"""A worker gets quicker as the caches of PyTorch and JAX fill, but they also take memory."""

_OUTCOMES = {NotBuilt: "not built", Wrong: "wrong", Unclear: "unclear", ConversionError: "refused", Exception: "error"}


def survey(library, names, verbose=False):
    """Yields each name with its result. JAX must not have run yet, since its threads would not survive a fork."""
    gc.freeze()
    pending = list(names)
    while pending:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        work = (library, pending[:_MODELS_PER_WORKER], theirs, verbose)
        worker = multiprocessing.get_context("fork").Process(target=_work, args=work, daemon=True)
        worker.start()
        theirs.close()
        if_stopped = None
        try:
            while True:
                is_final, result = ours.recv()
                if_stopped = None if is_final else result
                if is_final:
                    yield pending.pop(0), result
        except EOFError:
            worker.join()
        if if_stopped:
            yield pending.pop(0), if_stopped


def _work(library, names, pipe, verbose):
    def begin_stage(seconds, outcome):
        """The system ends this process at a limit, so the result for that case is sent in advance."""
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + seconds, resource.RLIM_INFINITY))
        pipe.send((False, {"outcome": outcome, "detail": "it takes too much time or memory"}))

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    for name in names:
        torch.manual_seed(0)
        try:
            begin_stage(_SECONDS_TO_BUILD, "not built")
            case = library.build(name)
            begin_stage(_SECONDS_TO_CHECK, "error")
            result = {"outcome": "passed"} | ({} if check(case) else {"detail": "longer inputs are refused"})
        except Exception as error:
            if verbose:
                traceback.print_exc()
            outcome = next(outcome for kind, outcome in _OUTCOMES.items() if isinstance(error, kind))
            text = f"{type(error).__name__}: {error}" if outcome == "error" else str(error)
            result = {"outcome": outcome, "detail": " ".join(text.split())[:300]}
        pipe.send((True, result))
