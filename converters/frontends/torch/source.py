"""What a model keeps of its PyTorch source."""

from converters.graph.provenance import CallSignature, Ranges, Source
from converters.graph.units import Unit


def describe(root: Unit) -> Source:
    """It names the source's modules, since a recording for `verify` may have some that a fused layer replaces."""
    paths = (".".join(path) for path, _ in root.walk())
    ranges = Ranges(names=tuple((path, path) for path in paths if path))
    return Source("torch", signature=root.source.signature if root.source else CallSignature(), ranges=ranges)
