"""What a module remembers beside its members, under the file's names, and the form that each record must have."""

from collections.abc import Callable
from typing import Any, NamedTuple

from converters.common.errors import ConversionError
from converters.common.ties import Tie, members_of, set_ties, ties_of
from converters.graph.provenance import Attributes, LoadRecord, Source, UnusedTensor
from converters.graph.stacks import Item
from converters.layouts.namings import Naming, namings_of, set_namings
from converters.layouts.slots import Layout
from converters.model import interface


class Record(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], None]
    is_sound: Callable[[Any, Any], bool]
    """Takes the module and what the file has."""


def _is_tuple_of(cls: Any, values: Any) -> bool:
    return type(values) is tuple and all(isinstance(value, cls) for value in values)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | None)


def _is_sound_stack(module: Any, items: Any) -> bool:
    if not (isinstance(module, interface.GraphModule) and _is_tuple_of(Item, items)):
        return False
    has_members = tuple(item.name for item in items) == interface.member_names(module)
    return has_members and all(
        callable(members_of(module)[name]) and isinstance(axis, int | None) for name, axis in items
    )


def _are_sound_ties(module: Any, ties: Any) -> bool:
    return _is_tuple_of(Tie, ties) and all(path and _is_tuple_of(str, path) for tie in ties for path in tie)


def _are_sound_attributes(module: Any, attributes: Any) -> bool:
    if not (isinstance(attributes, Attributes) and _is_tuple_of(tuple, attributes.values)):
        return False
    are_pairs = all(len(pair) == 2 and isinstance(pair[0], str) and _is_plain(pair[1]) for pair in attributes.values)
    return are_pairs and _is_tuple_of(str, attributes.others) and isinstance(attributes.origins, str)


def _are_sound_namings(module: Any, namings: Any) -> bool:
    return _is_tuple_of(Naming, namings) and all(
        _is_tuple_of(str, naming.paths) and _is_tuple_of(str, naming.names) and isinstance(naming.layout, Layout)
        for naming in namings
    )


_RECORDS = {
    "source": Record(interface.source_of, interface.set_source, lambda _, record: isinstance(record, Source)),
    "unused": Record(
        interface.unused_tensors_of, interface.set_unused_tensors, lambda _, record: _is_tuple_of(UnusedTensor, record)
    ),
    "loaded": Record(
        interface.load_record_of, interface.set_load_record, lambda _, record: isinstance(record, LoadRecord)
    ),
    "attributes": Record(interface.attributes_of, interface.set_source_attributes, _are_sound_attributes),
    "stack": Record(interface.stack_of, interface.set_stack, _is_sound_stack),
    "namings": Record(namings_of, set_namings, _are_sound_namings),
    "ties": Record(ties_of, set_ties, _are_sound_ties),
}


def records_of(module: Any) -> dict[str, Any]:
    records = {name: record for name, kind in _RECORDS.items() if (record := kind.read(module))}
    if interface.stack_of(module) == ():  # a list that has been emptied is still one
        records["stack"] = ()
    return records


def restore_record(module: Any, name: str, record: Any) -> None:
    if name not in _RECORDS:
        raise ConversionError(f"it gives a {type(module).__name__} the unknown record {name!r}")
    if not _RECORDS[name].is_sound(module, record):
        raise ConversionError(f"it gives a {type(module).__name__} a record {name!r} that does not fit it")
    _RECORDS[name].write(module, record)
