"""The frameworks and the libraries that models come from."""

import typing
from typing import Any, Literal

Framework = Literal["torch", "paddle"]
FRAMEWORKS: tuple[Framework, ...] = typing.get_args(Framework)

Library = Literal["transformers", "timm", "diffusers", "peft"]
"""Those whose models have a config, and can go back to them."""


def framework_of(value: Any) -> Framework | None:
    """The framework that a live tensor or module belongs to, told without importing either."""
    packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
    return next((framework for framework in FRAMEWORKS if framework in packages), None)


def is_from_transformers(value: object) -> bool:
    """Whether it is a model of Hugging Face's transformers. This does not import that."""
    return any(cls.__module__ == "transformers.modeling_utils" for cls in type(value).__mro__)


def library_of(value: object) -> Library | None:
    """The library that a live model belongs to, told without importing any."""
    files = [cls.__module__ for cls in type(value).__mro__]
    if is_from_transformers(value):
        return "transformers"
    if "diffusers.models.modeling_utils" in files:
        return "diffusers"
    return "timm" if any(file.startswith("timm.") for file in files) and hasattr(value, "pretrained_cfg") else None
