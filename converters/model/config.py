"""`model.config`: the settings of a model from transformers, which can be read without that library."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from converters.common.errors import InputError, printable
from converters.graph.provenance import Pretrained


class Config:
    """Has each setting as an attribute, as transformers' configs do. `to_dict()` returns them all."""

    def __init__(self, settings: Mapping[str, Any], aliases: Mapping[str, str]) -> None:
        vars(self).update(_settings=dict(settings), _aliases=dict(aliases))

    def __getattr__(self, name: str) -> Any:
        settings = vars(self).get("_settings", {})  # `copy` asks an empty object
        key = vars(self).get("_aliases", {}).get(name, name)
        if key == "num_labels" and "id2label" in settings:
            return len(settings["id2label"])
        if key not in settings:
            raise AttributeError(f"The config has no setting {name!r}.")
        value = settings[key]
        if key == "id2label" and value:  # JSON has only strings as keys
            return {int(index): label for index, label in value.items()}
        return Config(value, {}) if isinstance(value, dict) and "model_type" in value else value

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise InputError(
            printable(f"The model was converted with its config, so setting `{name}` would have no effect. ")
            + "Pass the setting to `from_pretrained`."
        )

    def __dir__(self) -> list[str]:
        return [*self._settings, *self._aliases, "to_dict"]

    def __repr__(self) -> str:
        return f"Config({json.dumps(self._settings, indent=2)})"

    def to_dict(self) -> dict[str, Any]:
        return self._settings | {"id2label": self.id2label} if "id2label" in self._settings else dict(self._settings)


def config_of(pretrained: Pretrained) -> Config:
    return Config(json.loads(pretrained.defaults) | json.loads(pretrained.config), dict(pretrained.aliases))
