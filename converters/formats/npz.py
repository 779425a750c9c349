"""NumPy's `.npz`."""

import warnings
import zipfile

import numpy as np

from converters.formats.checkpoint import Checkpoint


def read(archive: zipfile.ZipFile) -> Checkpoint:
    tensors = {}
    for member in archive.namelist():
        with archive.open(member) as stream:
            holds_objects = b"'|O'" in stream.readline()  # the header is one line
            stream.seek(0)
            array = None if holds_objects else np.lib.format.read_array(stream, allow_pickle=False)
        name = member.removesuffix(".npy")
        if array is not None and array.dtype.kind in "biufc":
            tensors[name] = array.astype(array.dtype.newbyteorder("="), copy=False)
        elif array is None or array.dtype.kind == "V":
            warnings.warn(f"Skipped {name!r}: it holds objects or a dtype that `.npz` cannot name.", stacklevel=2)
    return Checkpoint(tensors, "npz")
