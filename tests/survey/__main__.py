"""Converts tiny random models of transformers, timm and diffusers, and compares their outputs and gradients.

    python tests/survey                        # those without a stored result, so it resumes where it was stopped
    python tests/survey timm --again failing   # and those of one library that failed
    python tests/survey --match "llama|bert" --again all --verbose
    python tests/survey --sample 5             # five of each library that passed before. It stores nothing.

It exits with an error if a model is wrong, or if one of a sample no longer passes.
"""

import argparse
import logging
import os
import random
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

# These must be set before the libraries are imported. Some default configs name a model to download.
os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "SYMPY_CACHE_SIZE": "100000"}

import jax
import reporting
import torch
from libraries import LIBRARIES
from workers import survey

from converters.frontends.torch import live

_AGAIN = {"failing": reporting.FAILURES, "unbuilt": ("not built",), "all": (*reporting.FAILURES, "not built", "passed")}


def _prepare():
    """Makes the checks as quick as they can be."""
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # the older code generator is three times as fast
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    # The workers inherit all that a first capture imports.
    live.capture(torch.nn.Conv1d(2, 2, 2), (torch.ones(2, 2, 5),), {}, None)
    # The survey generates no text, and capturing a step of that would take a quarter of its time.
    mock.patch("converters.frontends.transformers.capture_step", return_value=None).start()


def _chosen(names, outcomes, options):
    """In a random order, so that the first part of a run tells much about the rest."""
    names = [name for name in names if re.fullmatch(options.match, name)]
    random.Random(options.seed).shuffle(names)
    if options.sample:
        return [name for name in names if outcomes.get(name) == "passed"][: options.sample]
    return [name for name in names if name not in outcomes or outcomes[name] in _AGAIN.get(options.again, ())]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("libraries", nargs="*", default=list(LIBRARIES), help=f"some of {', '.join(LIBRARIES)}")
    parser.add_argument("--match", default=".*", help="a regular expression for the models' names")
    parser.add_argument("--again", choices=_AGAIN, help="which of the stored results to check again")
    parser.add_argument("--sample", type=int, help="how many models of each library to check again")
    parser.add_argument("--seed", type=int, default=0, help="for the sample")
    parser.add_argument("--results", type=Path, default=reporting.RESULTS, help="another file for the results")
    parser.add_argument("--verbose", action="store_true", help="print the traceback of each failure")
    options = parser.parse_args()
    if unknown := set(options.libraries) - LIBRARIES.keys():
        parser.error(f"choose libraries from {', '.join(LIBRARIES)}, not {', '.join(unknown)}")

    _prepare()
    has_failed = False
    for title in options.libraries:
        library, stored = LIBRARIES[title](), reporting.read(options.results)
        outcomes = {name: result["outcome"] for (other, name), result in stored.items() if other == title}
        for name, result in survey(library, _chosen(library.names(), outcomes, options), options.verbose):
            print(name, *result.values(), flush=True)
            has_failed |= result["outcome"] in (reporting.FAILURES if options.sample else ("wrong",))
            if not options.sample:
                reporting.append({"library": title, "name": name} | result, options.results)
    if not options.sample and options.results == reporting.RESULTS:
        reporting.tidy(options.results)
        reporting.PAGE.write_text(reporting.page(), "utf-8")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
