"""Renews the checksums by which a file of adapters leaves out the weights that have not been trained."""

import dataclasses
import json

import numpy as np
from flax import nnx

from converters.export.baseline import remember_baseline
from converters.graph.provenance import Pretrained
from converters.graph.variables import origin_of
from converters.model.interface import GraphModule, set_source, source_of


class StoredWeights:
    """The weights as the file has them, by the source's names."""

    def __init__(self) -> None:
        self._arrays: dict[str, list[np.ndarray]] = {}

    def note(self, variable: nnx.Variable) -> None:
        if (origin := origin_of(variable)) and not origin.is_constant:
            for name in (origin.name, *origin.aliases):
                self._arrays.setdefault(name, []).append(variable.get_value())

    def renew_checksums(self, model: GraphModule) -> None:
        """Only a weight that still has its old checksum gets a new one. Any other counts as trained.

        The old ones were taken when a model first got adapters. Without them, any weight may have been trained.
        """
        source = source_of(model)
        if not (source and source.pretrained):
            return
        remember_baseline(model)
        old = json.loads(source.pretrained.checksums or "{}")
        unchanged = {name for name, arrays in self._arrays.items() if sorted(map(_checksum, arrays)) == old.get(name)}
        renewed: Pretrained = source_of(model).pretrained  # type: ignore[union-attr, assignment]
        new = json.loads(renewed.checksums)
        checksums = json.dumps({name: value for name, value in new.items() if name in unchanged})
        set_source(model, dataclasses.replace(source, pretrained=renewed._replace(checksums=checksums)))


def _checksum(array: np.ndarray) -> int:
    bits = np.asarray(array).real.astype(np.float32).view(np.uint32)
    return int((bits ^ (bits >> 16)).sum(dtype=np.uint32))
