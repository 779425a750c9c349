"""The frameworks that models come from."""

import typing
from typing import Any, Literal

Framework = Literal["torch", "paddle"]
FRAMEWORKS: tuple[Framework, ...] = typing.get_args(Framework)


def framework_of(value: Any) -> Framework | None:
    """The framework that a live tensor or module belongs to, told without importing either."""
    packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
    return next((framework for framework in FRAMEWORKS if framework in packages), None)


def is_from_transformers(value: object) -> bool:
    """Whether it is a model of Hugging Face's transformers. This does not import that."""
    return any(cls.__module__ == "transformers.modeling_utils" for cls in type(value).__mro__)
