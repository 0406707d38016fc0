"""A net's variables and attributes, to and from a file's datasets."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from puzzle.checkpoint import hdf
from puzzle.checkpoint.blueprint import describe, detailsOf, pathsIn
from puzzle.checkpoint.protocol import Saved
from puzzle.core.array import GPUArray
from puzzle.core.columns import Columns
from puzzle.core.notices import warn
from puzzle.errors import CheckpointError
from puzzle.variable import Variable

Change = Callable[[], object]


class Entry(NamedTuple):
    """A module, its dotted path from the root's name on, and the start of its keys."""

    module: Saved
    path: str
    key: str


def entriesOf(net: Saved, name: str | None, uniqueNames: bool) -> list[Entry]:
    root = rootName(net, name)
    entries = []
    for inner, module in net._walk():
        path = f"{root}.{inner}" if inner else root
        short = f"{path.partition('.')[0]}.{path.rpartition('.')[2]}"
        entries.append(Entry(module, path, short if uniqueNames and path else path))
    return entries


def rootName(net: Saved, name: str | None) -> str:
    return str((net.name or "") if name is None else name)


def saveNet(
    net: Saved,
    target: Any,
    numbers: dict[Variable, int],
    name: str | None,
    compress: str | None,
    uniqueNames: bool,
    withBlueprint: bool,
) -> bytes | None:
    """`numbers` are those of the variables that the file already has, and gain the new ones."""
    with hdf.explaining(net, "save", target):
        if compress not in ("gzip", "lzf", None):
            raise CheckpointError(f"compress must be 'gzip', 'lzf' or None, got {compress!r}")
        existing = target if hdf.isOpenFile(target) else {}
        contents, fresh = hdf.Contents(groups=["params", "links"]), dict[Variable, int]()
        first = len(existing.get("params", ()))

        for module, path, key in _distinct(entriesOf(net, name, uniqueNames)):
            for varName, var in module.vars.items():
                if var not in numbers and var not in fresh:
                    fresh[var] = first + len(fresh)
                    contents.add(f"params/{fresh[var]}", var.data, compress)
                contents.add(f"links/{key}.{varName}", np.int64(numbers[var] if var in numbers else fresh[var]))
            for counter, count in module._savedCounters().items():
                contents.add(f"counters/{key}.{counter}", np.int64(count))
            if module._trainedColumns.names:
                contents.add(f"columns/{path}.names", json.dumps(module._trainedColumns.names))
            isContainer = module._children() is not None
            contents.groups += [f"attrs.{path}"] * isContainer
            for attrName, attr in module.attrs.items():
                place = f"attrs.{path}/{attrName}" if isContainer else f"attrs/{key}.{attrName}"
                contents.add(place, attr, None if isContainer else compress)

        if withBlueprint and "blueprint" not in existing:
            contents.add("blueprint", json.dumps(describe(net), indent=4, sort_keys=True))
            contents.add("details", json.dumps({"root": rootName(net, name), **detailsOf(net, pathsIn(net), {})}))
        image = hdf.write(target, contents)
    numbers.update(fresh)
    return image


def loadState(net: Saved, file: hdf.Reader, done: dict[Variable, bool], name: str | None, uniqueNames: bool) -> None:
    """Read and check everything, and only then change the net. Variables in `done` are skipped; the rest join it."""
    entries = _distinct(entriesOf(net, name, uniqueNames))
    if missing := missingKeys(entries, file):
        raise CheckpointError(_whyMissing(missing, net, file, name, uniqueNames))
    if "links" not in file and any(key.endswith(".states") for key in file.keys):
        raise CheckpointError("it holds an optimizer's state, and no net")

    seen = dict(done)
    groups = {hdf.normalized(f"attrs.{entry.path}") for entry in entries if entry.module._children() is not None}
    changes = [change for entry in entries for change in _changes(entry, file, seen, groups)]
    _tellOfLostValues(entries, file)
    for change in changes:
        change()
    done.update(seen)


def missingKeys(entries: list[Entry], file: hdf.Reader) -> list[str]:
    return [key for entry in entries for key in _requiredKeys(entry) if key not in file]


def parameterKey(file: hdf.Reader, entry: Entry, name: str) -> str:
    return f"params/{file.integer(f'links/{entry.key}.{name}')}"


def _requiredKeys(entry: Entry) -> list[str]:
    module, _, key = entry
    attrs = module.attrs if module._children() is None else ()
    return [f"links/{key}.{name}" for name in module.vars] + [f"attrs/{key}.{name}" for name in attrs]


def _distinct(entries: list[Entry]) -> list[Entry]:
    owners: dict[str, str] = {}
    for entry in entries:
        for key in map(hdf.normalized, _requiredKeys(entry)):
            if key in owners:
                raise CheckpointError(f"the modules {owners[key]!r} and {entry.path!r} would share the key {key!r}")
            owners[key] = entry.path
    return entries


def _whyMissing(missing: list[str], net: Saved, file: hdf.Reader, name: str | None, uniqueNames: bool) -> str:
    lack = f"it has no {missing[0]!r}" + (f", nor {len(missing) - 1} more that this net needs" * (len(missing) > 1))
    links = file.under("links")
    if not missingKeys(entriesOf(net, name, not uniqueNames), file):
        return f"{lack}; load it with assumeUniqueNames={not uniqueNames}"
    for root in dict.fromkeys(link.partition(".")[0] for link in links):
        if not missingKeys(entriesOf(net, root, uniqueNames), file):
            return f"{lack}; it was saved under another name, so load it with name={root!r}"
    held = ", ".join(links[:4] + ["..."] * (len(links) > 4)) or "none"
    return f"{lack}; it is of another net, whose variables are {held}"


def _changes(entry: Entry, file: hdf.Reader, seen: dict[Variable, bool], groups: set[str]) -> Iterator[Change]:
    """`groups` are those of all the net's containers."""
    module, path, key = entry
    for name, var in module.vars.items():
        if var in seen:
            continue
        seen[var], stored = True, parameterKey(file, entry, name)
        if module.varLoader is not None:
            yield functools.partial(module.varLoader, name, file.array(stored))
        else:
            yield functools.partial(var.data.set, file.fitting(stored, var.data.shape, var.data.dtype, f"{key}.{name}"))

    if module._children() is None:
        yield from (_attrChange(module, name, file, f"attrs/{key}.{name}") for name in module.attrs)
    else:
        group = hdf.normalized(f"attrs.{path}")
        for stored in file.under(group):
            # The group of a container named "a/b" lies inside that of one named "a".
            if not any(f"{group}/{stored[:end]}" in groups for end, char in enumerate(stored) if char == "/"):
                yield functools.partial(module.setAttr, _attrName(entry, stored), file.array(f"{group}/{stored}"))

    counters = {counter: f"counters/{key}.{counter}" for counter in module._counters}
    if all(place in file for place in counters.values()):
        yield functools.partial(
            module._restoreCounters, {name: file.integer(place) for name, place in counters.items()}
        )
    else:
        yield module._guessCounters
    if (place := f"columns/{path}.names") in file:
        yield functools.partial(setattr, module, "_trainedColumns", _readColumns(file, place))


def _readColumns(file: hdf.Reader, key: str) -> Columns:
    try:
        names = json.loads(file.array(key).item())
        return Columns({role: list(map(str, listed)) for role, listed in names.items()})
    except (AttributeError, RecursionError, TypeError, ValueError):
        raise CheckpointError(f"{key!r} is damaged") from None


def _tellOfLostValues(entries: list[Entry], file: hdf.Reader) -> None:
    """Where the net ties variables that the file keeps apart, all but the first are dropped."""
    firsts: dict[Variable, tuple[str, str]] = {}
    for entry in entries:
        for name, var in entry.module.vars.items():
            place = f"{entry.key}.{name}", parameterKey(file, entry, name)
            first = firsts.setdefault(var, place)
            if (
                first[1] != place[1]
                and place[1] in file
                and not np.array_equal(file.array(first[1]), file.array(place[1]))
            ):
                warn(entry.module, f"{place[0]} is tied to {first[0]}, whose values it gets, but differs in the file")


def _attrName(entry: Entry, stored: str) -> str:
    """`stored` starts with the name that the container had when it was saved, and either part may hold dots."""
    parts = entry.path.split(".")
    for owner in (entry.module.name or "", *(".".join(parts[start:]) for start in range(len(parts)))):
        if stored.startswith(prefix := hdf.normalized(f"{owner}.x")[:-1]):
            return stored.removeprefix(prefix)
    return stored.split(".", 1)[-1]


def _attrChange(module: Saved, name: str, file: hdf.Reader, key: str) -> Change:
    current = module.attrs[name]
    if module.attrLoader is not None:
        return functools.partial(module.attrLoader, name, file.array(key))
    if isinstance(current, GPUArray):
        return functools.partial(current.set, file.fitting(key, current.shape, current.dtype, key.partition("/")[2]))
    values = file.array(key)
    return functools.partial(module.setAttr, name, hdf.inFormOf(current, values))
