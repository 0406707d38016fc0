"""Holds the package to a listing, and prints each breach: `python -m tests.released.surface.check LISTING`.

It runs as a process of its own, because `puzzle.compat.install` cannot be undone.
"""

import inspect
import sys
from pathlib import Path

import puzzle.compat
from tests.released.surface.allowed import allowedDefaults
from tests.released.surface.listing import Item, readListing, withInherited
from tests.released.surface.members import MISSING, callOf, declared, resolve
from tests.released.surface.samples import sampleOf, samplesByClass
from tests.released.surface.shell import SHELL_KINDS, shellItems
from tests.released.surface.signatures import breaches, signatureText, valueText


def ownerAndName(path):
    name = path.replace(":", ".").rpartition(".")[2]
    return resolve(path[: -len(name) - 1]), name


def callBreaches(item, origin):
    owner, name = ownerAndName(item.path)
    if name.startswith("__") and declared(owner, name) in (None, vars(object).get(name, MISSING)):
        yield "is gone"
        return
    if not callable(getattr(owner, name)):
        yield "can no longer be called"
        return
    kind, signature = callOf(owner, name)
    if (item.kind, kind) == ("function", "method"):
        yield "now needs an instance"
    yield from breaches(item.detail, signature, allowedDefaults(origin))


def attributeBreaches(item):
    """It may be on the class or on its instances, and plain or computed."""
    owner, name = ownerAndName(item.path)
    member, sample = declared(owner, name), sampleOf(owner) if inspect.isclass(owner) else owner
    if member is MISSING and not hasattr(sample, name):
        yield "is gone"
    elif item.kind == "settable" and isinstance(member, property) and not member.fset:
        yield "can no longer be set"
    elif item.detail and (value := f"= {valueText(getattr(owner if sample is None else sample, name))}") != item.detail:
        yield f"was {item.detail[2:]}, and is {value[2:]}"


def aliasBreaches(item, promises):
    thing = resolve(item.path)
    if thing is resolve(item.detail):
        return
    isException = inspect.isclass(thing) and issubclass(thing, BaseException)
    targets = [(x, origin) for x, origin in promises if f"{x.path}.".startswith(f"{item.detail}.")]
    if not item.path.startswith("PuzzleLib") or isException or not targets:
        yield f"is no longer {item.detail}"
        return
    for target, origin in targets:  # puzzle.compat may put a thin layer in between, if that keeps the same promises.
        moved = target._replace(path=item.path + target.path.removeprefix(item.detail))
        yield from (f"{moved.path} {text}" for text in itemBreaches(moved, origin, promises))


def itemBreaches(item, origin, promises):
    match item.kind:
        case "module" | "includes" | "object":
            resolve(item.path)
        case "class" if not inspect.isclass(resolve(item.path)):
            yield "is no longer a class"
        case "class":
            if item.detail:
                yield from breaches(item.detail, signatureText(resolve(item.path)), allowedDefaults(origin))
        case "base":
            if not issubclass(resolve(item.path), resolve(item.detail)):
                yield f"is no longer a subclass of {item.detail}"
        case "member":
            if (value := f"= {resolve(item.path).value!r}") != item.detail:
                yield f"was {item.detail[2:]}, and is {value[2:]}"
        case "function" | "method":
            yield from callBreaches(item, origin)
        case "attribute" | "settable":
            yield from attributeBreaches(item)
        case "alias":
            yield from aliasBreaches(item, promises)
        case "differentiable":
            module, name = ownerAndName(item.path)
            if name not in module.DIFFERENTIABLE:
                yield "is no longer differentiable"
        case "borrows":
            module, lender = resolve(item.path), resolve(item.detail)
            lent = [x for x in lender.__all__ if x[0] != "_" and not inspect.ismodule(vars(lender).get(x, lender))]
            yield from (f"lacks {name!r}" for name in lent if name not in module.__all__ or not hasattr(module, name))
        case _:
            raise ValueError(f"the listing has a line of an unknown kind: {item}")


def exportBreaches(item):
    module, _, name = item.path.partition(":")
    isExport = item.kind in ("class", "function", "object", "alias") and "." not in name
    if isExport and name not in resolve(module).__all__:
        yield "is no longer in __all__"


def pythonBreaches(items):
    try:
        samplesByClass()
    except Exception as error:  # The other items can still be checked, and are likely to show the cause.
        yield f"attributes were not checked, as an instance could not be made: {error!r}"
        items = [item for item in items if item.kind not in ("attribute", "settable")]

    promises = list(withInherited(items))
    for item, origin in promises:
        try:
            found = [*itemBreaches(item, origin, promises), *exportBreaches(item)]
        except (ImportError, AttributeError) as error:
            found = [f"is gone ({error})"]
        yield from (f"{item.path}: {text}" for text in found)


def shellBreaches(items):
    now = {item[:2]: item for item in shellItems()}
    for item in items:
        new = now.pop(item[:2], None)
        if new is None:
            yield f"{item.kind} {item.path}: is gone"
        elif new.detail not in (item.detail, item.detail.removesuffix(" required")):
            yield f"{item.kind} {item.path}: was {item.detail}, and is {new.detail}"
    for new in now.values():
        if new.detail.endswith(" required") and Item("command", new.path.rpartition("/")[0]) in items:
            yield f"{new.kind} {new.path}: is new, and required"


def allBreaches(listing):
    items = readListing(listing)
    yield from shellBreaches([item for item in items if item.kind in SHELL_KINDS])
    puzzle.compat.install()
    yield from pythonBreaches([item for item in items if item.kind not in SHELL_KINDS])


if __name__ == "__main__":
    for breach in dict.fromkeys(allBreaches(Path(sys.argv[1]))):
        print(breach)
