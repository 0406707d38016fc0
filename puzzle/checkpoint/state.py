"""A net's variables and attributes, to and from a file's datasets."""

import json
from collections.abc import Callable, Iterator
from functools import partial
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
    root = str((net.name or "") if name is None else name)
    entries = []
    for inner, module in net._walk():
        path = f"{root}.{inner}" if inner else root
        short = f"{path.partition('.')[0]}.{path.rpartition('.')[2]}"
        entries.append(Entry(module, path, short if uniqueNames and path else path))
    return entries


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
        existing = target if hdf.isOpenFile(target) else {}
        entries = _distinct(entriesOf(net, name, uniqueNames))
        variables = dict.fromkeys(var for entry in entries for var in entry.module.vars.values() if var not in numbers)
        fresh = {var: number for number, var in enumerate(variables, len(existing.get("params", ())))}

        items: list[tuple[str, Any]] = [(f"params/{number}", var.data) for var, number in fresh.items()]
        links = {**numbers, **fresh}
        for module, path, key in entries:
            items += [(f"links/{key}.{own}", np.int64(links[var])) for own, var in module.vars.items()]
            items += [(f"counters/{key}.{own}", np.int64(count)) for own, count in module._savedCounters().items()]
            if module._trainedColumns.names:
                items.append((f"columns/{path}.names", json.dumps(module._trainedColumns.names)))
            prefix = f"attrs/{key}." if module._children() is None else f"attrs.{path}/"
            items += [(prefix + own, attr) for own, attr in module.attrs.items()]
        if withBlueprint and "blueprint" not in existing:
            items.append(("blueprint", json.dumps(describe(net), indent=4, sort_keys=True)))
            items.append(("details", json.dumps({"root": entries[0].path, **detailsOf(net, pathsIn(net), {})})))
        image = hdf.write(target, items, ["params", "links", *_containerGroups(entries)], compress)
    numbers.update(fresh)
    return image


def loadState(net: Saved, file: hdf.Reader, done: dict[Variable, bool], name: str | None, uniqueNames: bool) -> None:
    """Read and check everything, and only then change the net. Variables in `done` are skipped; the rest join it."""
    entries = _distinct(entriesOf(net, name, uniqueNames))
    if missing := missingKeys(entries, file):
        raise CheckpointError(_whyMissing(missing, net, file, name, uniqueNames))
    if "links" not in file and file.optimizers():
        raise CheckpointError("it holds an optimizer's state, and no net")

    firsts: dict[Variable, tuple[str, str]] = {}
    groups = set(_containerGroups(entries))
    changes: list[Change] = []
    for entry in entries:
        changes += _variableChanges(entry, file, firsts, done)
        changes += _attrChanges(entry, file) if entry.module._children() is None else _noteChanges(entry, file, groups)
        changes += _recordChanges(entry, file)
    for change in changes:
        change()
    done.update(dict.fromkeys(firsts.keys() - done.keys(), True))


def missingKeys(entries: list[Entry], file: hdf.Reader) -> list[str]:
    return [key for entry in entries for key in _requiredKeys(entry) if key not in file]


def parameterKey(file: hdf.Reader, entry: Entry, name: str) -> str:
    return f"params/{file.integer(f'links/{entry.key}.{name}')}"


def _containerGroups(entries: list[Entry]) -> list[str]:
    return [hdf.normalized(f"attrs.{entry.path}") for entry in entries if entry.module._children() is not None]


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


def _variableChanges(
    entry: Entry, file: hdf.Reader, firsts: dict[Variable, tuple[str, str]], done: dict[Variable, bool]
) -> Iterator[Change]:
    """`firsts` has the name and the key under which each variable was first met. A tied one gets only those values."""
    module = entry.module
    for name, var in module.vars.items():
        shown, key = f"{entry.key}.{name}", parameterKey(file, entry, name)
        if var in firsts:
            first, firstKey = firsts[var]
            if key != firstKey and key in file and not np.array_equal(file.array(firstKey), file.array(key)):
                yield partial(
                    warn, module, f"{shown} is tied to {first}, whose values it gets, but differs in the file"
                )
        elif var not in done and module.varLoader is not None:
            yield partial(module.varLoader, name, file.array(key))
        elif var not in done:
            yield partial(var.data.set, file.fitting(key, var.data.shape, var.data.dtype, shown))
        firsts.setdefault(var, (shown, key))


def _attrChanges(entry: Entry, file: hdf.Reader) -> Iterator[Change]:
    module = entry.module
    for name, current in module.attrs.items():
        key = f"attrs/{entry.key}.{name}"
        if module.attrLoader is not None:
            yield partial(module.attrLoader, name, file.array(key))
        elif isinstance(current, GPUArray):
            yield partial(current.set, file.fitting(key, current.shape, current.dtype, f"{entry.key}.{name}"))
        else:
            yield partial(module.setAttr, name, hdf.inFormOf(current, file.array(key)))


def _noteChanges(entry: Entry, file: hdf.Reader, groups: set[str]) -> Iterator[Change]:
    """A container's attributes, which are all that its group holds. `groups` are those of all the containers."""
    group = hdf.normalized(f"attrs.{entry.path}")
    for stored in file.under(group):
        # The group of a container named "a/b" lies inside that of one named "a".
        if not any(f"{group}/{stored[:end]}" in groups for end, char in enumerate(stored) if char == "/"):
            yield partial(entry.module.setAttr, _attrName(entry, stored), file.array(f"{group}/{stored}"))


def _recordChanges(entry: Entry, file: hdf.Reader) -> Iterator[Change]:
    """What it has noted of its training: counters, and the names of columns."""
    module = entry.module
    counters = {name: f"counters/{entry.key}.{name}" for name in module._counters}
    yield partial(module._restoreCounters, {name: file.integer(key) for name, key in counters.items() if key in file})
    if (key := f"columns/{entry.path}.names") in file:
        names = {role: list(map(str, listed)) for role, listed in file.json(key).items()}
        yield partial(setattr, module, "_trainedColumns", Columns(names))


def _attrName(entry: Entry, stored: str) -> str:
    """`stored` starts with the name that the container had when it was saved, and either part may hold dots."""
    parts = entry.path.split(".")
    for owner in (entry.module.name or "", *(".".join(parts[start:]) for start in range(len(parts)))):
        if stored.startswith(prefix := hdf.normalized(f"{owner}.x")[:-1]):
            return stored.removeprefix(prefix)
    return stored.split(".", 1)[-1]
