"""Finding what a path of the listing names, by the means that a user has."""

import importlib
import inspect

from tests.released.surface.samples import RETURNED
from tests.released.surface.signatures import signatureText

MISSING = object()


def resolve(path):
    """`module` or `module:name.member`. The module "returned" stands for results whose classes are not exported."""
    module, _, names = path.partition(":")
    names = names.split(".") if names else []
    found = RETURNED[names.pop(0)]() if module == "returned" else importlib.import_module(module)
    for name in names:
        found = getattr(found, name)
    return found


def declared(owner, name):
    """The member as its class or a base states it, with no descriptor run."""
    return inspect.getattr_static(owner, name, MISSING)


def callOf(owner, name):
    """("method", signature) for what needs an instance; ("function", signature) for what `owner` itself can call."""
    member = declared(owner, name)
    isBoundLater = hasattr(member, "__get__") and not isinstance(member, staticmethod | classmethod)
    needsInstance = inspect.isclass(owner) and isBoundLater
    return "method" if needsInstance else "function", signatureText(getattr(owner, name), needsInstance, name)
