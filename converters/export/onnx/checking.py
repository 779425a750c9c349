"""Runs a file in onnxruntime, and compares it with what it should give."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from converters.common.errors import ConversionError, printable

TOLERANCE = 1e-4
"""Relative to an output's largest magnitude, or absolute if that is below 1."""


ROUNDED_TOLERANCE = 0.1
"""For a model that rounds its activations: the root mean square of the errors, relative to that of the output."""


def _mean_error(expected: np.ndarray, found: np.ndarray) -> float:
    size = np.linalg.norm(expected[np.isfinite(expected)]) or 1
    return float(np.linalg.norm(_differences(expected, found)) / size)


def _largest_error(expected: np.ndarray, found: np.ndarray) -> float:
    return _differences(expected, found).max(initial=0) / np.abs(expected[np.isfinite(expected)]).max(initial=1)


def _differences(expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    is_same = (expected == found) | (np.isnan(expected) & np.isnan(found))
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.where(is_same, 0, np.abs(expected - found)), nan=np.inf)


def compare(
    file: Path, inputs: Mapping[str, np.ndarray], outputs: Sequence[np.ndarray], is_rounded: bool = False
) -> None:
    import onnxruntime

    shapes = {name: x.shape for name, x in inputs.items()}
    try:
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        results = session.run(None, dict(inputs))
    except Exception as error:  # its errors have no common base
        raise ConversionError(printable(f"onnxruntime cannot run the export on inputs of {shapes}: {error}")) from error
    error_of, tolerance = (_mean_error, ROUNDED_TOLERANCE) if is_rounded else (_largest_error, TOLERANCE)
    for port, expected, found in zip(session.get_outputs(), outputs, results, strict=True):
        if expected.shape != found.shape:
            problem = f"has shape {found.shape} instead of {expected.shape}"
        elif (difference := error_of(expected.astype(np.float64), found.astype(np.float64))) > tolerance:
            problem = f"is off by {difference:.2g}, where {tolerance:.2g} is allowed"
        else:
            continue
        raise ConversionError(
            printable(f"In onnxruntime, for inputs of {shapes}, `{port.name}` {problem}. Nothing was written.")
        )
