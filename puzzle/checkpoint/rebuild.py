"""Building a net from its blueprint, and filling it from the rest of the file."""

import contextlib
import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

from puzzle.checkpoint import hdf
from puzzle.checkpoint.blueprint import describeAlone, pathsIn
from puzzle.checkpoint.limits import MOST_BLUEPRINT_WEIGHTS, Allowance, weightsWithin
from puzzle.checkpoint.protocol import Saved
from puzzle.checkpoint.state import Entry, entriesOf, loadState, missingKeys, parameterKey
from puzzle.checkpoint.values import Path, decode, dtypeNamed
from puzzle.core.array import GPUArray
from puzzle.errors import BlueprintError, CheckpointError
from puzzle.gpuarray import to_gpu, zeros
from puzzle.registry import classNamed
from puzzle.variable import Variable, weightsAboutToBeLoaded

Tree = Mapping[str, Any]

OTHER_WAY = "; build the net in code and call its load()"


def load(source: hdf.Place, name: str | None = None, assumeUniqueNames: bool = False) -> Any:
    """Rebuild a net, in train mode, from a checkpoint alone: a path, its bytes or an open h5py file.

    Classes of your own must be defined, and a `Glue`'s functions registered, before the call. `name`
    and `assumeUniqueNames` are needed only for a PuzzleLib file that was saved with them.
    """
    with hdf.explaining("puzzle.load", "load", source), hdf.reading(source) as file:
        if "blueprint" not in file:
            raise BlueprintError(f"it has no blueprint{OTHER_WAY}")
        blueprint = file.json("blueprint", error=BlueprintError)
        details = file.json("details", error=BlueprintError) if "details" in file else {}
        if name not in (None, root := details.get("root", name)):
            raise BlueprintError(f"its blueprint is of the net {root!r}, not of {name!r}{OTHER_WAY}")
        if not isinstance(details.get("root", ""), str):
            raise BlueprintError(f"the name of its net must be text, got {root!r:.80}")
        builder = Builder(blueprint, details)
        with weightsAboutToBeLoaded(), weightsWithin(Allowance.ofFile(file.size, "weights")):
            net = builder.build()
        if root and net.name is None:
            net._rename(root)  # Named after it was built, as a child is; its load() must find these keys too.
        stored = file.namesByOwner("links")

        def agreement(uniqueNames: bool) -> tuple[int, int]:
            """Of one way of naming the modules with the file's keys."""
            entries = entriesOf(net, root, uniqueNames)
            return -len(missingKeys(entries, file)), len(stored.keys() & {entry.key for entry in entries})

        unique = max(assumeUniqueNames, not assumeUniqueNames, key=agreement)
        paths, known = pathsIn(net), dict[str, Variable]()
        with _wellFormed():
            for entry in entriesOf(net, root, unique):
                _, own = builder.savedAt(paths[id(entry.module)])
                names = own.get("variables", ()) if details else stored.get(entry.key, ())
                _supplyState(entry, file, own, [*names], known)
                for attr, (path, other) in own.get("sharedAttrs", {}).items():
                    _share(entry.module, attr, builder.moduleAt(tuple(path)).attrs[other])
        loadState(net, file, {}, root, unique)
    return net


def build(blueprint: Tree) -> Any:
    """A net with fresh weights, from what `getBlueprint()` returned."""
    with weightsWithin(Allowance(MOST_BLUEPRINT_WEIGHTS, "weights", "a blueprint")):
        return Builder(blueprint, {}).build()


class Builder:
    """Modules are made on demand by their paths, since one's arguments may refer to another."""

    def __init__(self, blueprint: Tree, details: Tree) -> None:
        self._blueprint, self._details = blueprint, details
        self._modules: dict[Path, Any] = {}
        self._begun: set[Path] = set()
        self._selfMade: set[Path] = set()  # Made by a container's own constructor, or such a container.

    def build(self) -> Any:
        with _wellFormed():
            net = self.moduleAt(())
            paths = pathsIn(net)
            for path, module in list(self._modules.items()):
                self._assignOptions(module, path)
            for path in sorted(self._selfMade):
                module, (blueprint, _) = self._modules[path], self.savedAt(path)
                assigned = set(map(module._parameterFor, module._changedOptions))
                if not _agrees(describeAlone(module, paths), blueprint, assigned):
                    raise BlueprintError(f"{_shown(path)} is not as a constructor makes it{OTHER_WAY}")
        return net

    def savedAt(self, path: Path) -> tuple[Tree, Tree]:
        """A module's blueprint and details."""
        blueprint, details = self._blueprint, self._details
        for name in path:
            blueprint, details = blueprint["modules"][name], details.get("modules", {}).get(name, {})
        return blueprint, details

    def _assignOptions(self, module: Any, path: Path) -> None:
        _, details = self.savedAt(path)
        for name, value in details.get("options", {}).items():
            if not module._isOption(name):
                raise BlueprintError(f"{_shown(path)} was saved with an option {name!r:.80} that it lacks{OTHER_WAY}")
            setattr(module, name, decode(value, self.moduleAt))

    def moduleAt(self, path: Path | list[Tree]) -> Any:
        if isinstance(path, list):  # The blueprint and details of an argument that is no part of the net.
            return Builder(*path).build()
        if path not in self._modules:
            if path in self._begun:
                raise BlueprintError(f"{_shown(path)} cannot be built before a module that refers to it")
            self._begun.add(path)
            module = self._construct(path)
            if path:
                module._rename(path[-1])
            self._complete(module, path)
        return self._modules[path]

    def _construct(self, path: Path) -> Any:
        blueprint, details = self.savedAt(path)
        cls = classNamed(blueprint["classname"], details.get("origin"))
        label, arguments = f"{_shown(path)} ({blueprint['classname']})", {}
        if blueprint["scheme"] is None:
            raise BlueprintError(f"the arguments of {label} were not recorded{OTHER_WAY}")
        for name, value in blueprint["scheme"].items():
            try:
                arguments[name] = decode(value, self.moduleAt)
            except BlueprintError as error:
                raise BlueprintError(f"{label} needs its argument {name}, but {error}{OTHER_WAY}") from error

        if cls._takesNodes():
            children = {name: self.moduleAt((*path, name)) for name in details.get("modules", blueprint["modules"])}
            arguments |= cls._nodeArguments(blueprint, children)
        signature = inspect.signature(cls.__init__)
        try:
            if unknown := arguments.keys() - signature.parameters.keys():
                raise TypeError(f"it takes no {', '.join(sorted(unknown))}")
            call = inspect.BoundArguments(signature, {next(iter(signature.parameters)): None, **arguments})
            return cls(*call.args[1:], **call.kwargs)
        except MemoryError:
            raise
        except Exception as error:
            raise BlueprintError(f"{label} cannot be built from its saved arguments: {error}{OTHER_WAY}") from error

    def _complete(self, module: Any, path: Path) -> None:
        """Give a container the children that its constructor did not, and each module its precision."""
        blueprint, details = self.savedAt(path)
        self._modules[path] = module
        if "edits" in blueprint:  # A Model whose layers were changed after its constructor had run.
            module._restoreEdits(decode(blueprint["edits"], lambda inner: self.moduleAt((*path, *inner))))
        made, saved = dict(module._children() or {}), blueprint.get("modules", {})
        if made.keys() - saved.keys():
            raise BlueprintError(f"{_shown(path)} makes children that the saved one lacked{OTHER_WAY}")

        order = blueprint["graph"] if isinstance(blueprint.get("graph"), list) else details.get("modules", saved)
        for name in order:
            inner = (*path, name)
            if name not in made:
                module._restoreChild(self.moduleAt(inner))
            elif inner not in self._modules:
                self._selfMade |= {path, inner}
                self._complete(made[name], inner)
            elif self._modules[inner] is not made[name]:
                raise BlueprintError(f"{_shown(inner)} is referred to before its container makes it{OTHER_WAY}")

        if "calctype" in details and (calctype := dtypeNamed(details["calctype"])) != module.calctype:
            (module.calcMode if module._children() is None else module._convertVariables)(calctype.type)


@contextlib.contextmanager
def _wellFormed() -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except RecursionError as error:
        raise BlueprintError("the blueprint is nested deeper than Python's recursion limit allows") from error
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise BlueprintError(f"the blueprint is malformed ({type(error).__name__}: {error})") from error


def _share(module: Saved, name: str, array: GPUArray) -> None:
    if (module.attrs[name].shape, module.attrs[name].dtype) != (array.shape, array.dtype):
        raise BlueprintError(f"{module} cannot share its {name} with an array of shape {array.shape}")
    module.setAttr(name, array)


def _agrees(made: Tree, saved: Tree, assigned: set[str]) -> bool:
    """Whether two modules are alike, children aside. Arguments that were `assigned` to the new one do not count.

    Nor do those that the class has gained since.
    """
    if made["scheme"] is not None and saved["scheme"] is not None:
        scheme = {name: value for name, value in made["scheme"].items() if name in saved["scheme"]}
        made = {**made, "scheme": scheme | {name: saved["scheme"][name] for name in assigned & scheme.keys()}}
    own = {key: value for key, value in saved.items() if key != "modules"}
    return made == own or json.dumps(made, sort_keys=True) == json.dumps(own, sort_keys=True)  # As text, for NaN.


def _supplyState(entry: Entry, file: hdf.Reader, details: Tree, names: list[str], known: dict[str, Variable]) -> None:
    """Make what the constructor did not: variables and attributes that were set later, and the ties."""
    module = entry.module
    for name in sorted({*names, *details.get("attrs", {})} - module.vars.keys() - module.attrs.keys()):
        isMethod = inspect.isroutine(getattr(type(module), name, None))
        if isMethod or name.startswith("__") or name in Saved.__annotations__:
            raise BlueprintError(f"{entry.key}.{name} would replace a part of the module itself{OTHER_WAY}")

    for name in names:
        key, current = parameterKey(file, entry, name), module.vars.get(name)
        if key not in known:
            built = (current.data.shape, current.data.dtype) if current else (file.form(key)[0], module._stateType())
            shape, dtype = details.get("variables", {}).get(name, built)
            if tuple(shape) != file.form(key)[0]:
                raise CheckpointError(f"{entry.key}.{name} should have shape {tuple(shape)}, not {file.form(key)[0]}")
            fits = current is not None and built == (tuple(shape), dtype) and current not in known.values()
            known[key] = module.vars[name] if fits else Variable(zeros(shape, dtypeNamed(str(dtype))))
        if known[key] is not current:
            module.setVar(name, known[key])

    for name, place in details.get("attrs", {}).items():
        key, attr = f"attrs/{entry.key}.{name}", module.attrs.get(name)
        form = (attr.shape, attr.dtype) if isinstance(attr, GPUArray) else None
        if place == "device" and form != file.form(key):
            module.setAttr(name, to_gpu(file.array(key)))
        elif place != "device" and (form or name not in module.attrs):
            module.setAttr(name, hdf.inFormOf(None, file.array(key)))


def _shown(path: Path) -> str:
    return repr(".".join(path)) if path else "the net"
