"""Objects whose settings are attributes. What is assigned to one takes effect, or is answered."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from puzzle.core.notices import warnOnce
from puzzle.errors import PuzzleError

NUMBERS = (int, float, np.number, np.bool)
LEAST_LIKENESS = 0.8

# What other toolkits call our settings, in lower case and without underscores.
OTHER_NAMES = {
    "learnRate": "lr learningrate rate stepsize eta",
    "lr": "learnrate learningrate rate",
    "momRate": "momentum",
    "beta1": "betas",
    "schedule": "scheduler lrscheduler",
    "epsilon": "eps",
    "weightDecay": "wd decay",
    "factor": "alpha rho gamma",
    "minFactor": "momentum",
    "p": "rate prob probability ratio",
    "dropout": "p",
    "pad": "padding",
    "stride": "strides",
    "ceil": "ceilmode",
    "size": "kernelsize poolsize",
    "W": "weight weights kernel",
    "b": "bias",
    "scale": "weight gamma scalefactor",
    "bias": "beta",
    "mean": "runningmean movingmean",
    "var": "runningvar movingvariance variance",
    "train": "training",
    "is_train": "train training",
    "const": "value",
    "frozen": "requiresgrad trainable",
    "weights": "weight classweight",
    "withMask": "usemask",
    "actArgs": "args",
    "type": "noisetype",
}

LACKING = ("activation", "bias", "reduction", "weight")  # Other toolkits' layers and costs have these.


class Configurable:
    """Python would keep a value under a misspelt name, and the program would run on with the old setting."""

    _refusal: ClassVar[type[PuzzleError]] = PuzzleError
    _builtIn: ClassVar[bool] = False  # True of our classes, but not of users' subclasses of them.
    _uncheckedNames: ClassVar[frozenset[str]] = frozenset()  # What every step assigns.
    _fixedNames: ClassVar[tuple[str, ...]] = ()  # What only the constructor can set.
    _keepsArguments: ClassVar[bool] = False  # Each as an attribute, so its constructor can check a new value.
    _holdsNotes: ClassVar[bool] = False  # Programs often keep numbers of their own on it.
    _isBuilding = False
    _addedAttributes: tuple[str, ...] = ()  # The attributes that it has gained since its constructor ran.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        isOurs = cls.__module__.startswith("puzzle.") and not cls.__module__.startswith("puzzle.models.")
        cls._builtIn = vars(cls).get("_builtIn", isOurs)  # The published models are written as a user's would be.
        if "__init__" in vars(cls):
            cls.__init__ = _watched(cls.__init__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._uncheckedNames or name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            self._assignPublic(name, value)

    def _assignPublic(self, name: str, value: Any) -> None:
        if self._isBuilding:
            object.__setattr__(self, name, value)
        elif name in self._fixedNames and name in vars(self) and value != vars(self)[name]:
            raise self._refusal(f"{self}: {name} cannot be changed; build a new {type(self).__name__}")
        elif name in vars(self) or hasattr(type(self), name):
            self._changeAttribute(name, value)
        else:
            self._checkNewName(name, value)
            self._addedAttributes = (*self._addedAttributes, name)
            object.__setattr__(self, name, value)

    def _changeAttribute(self, name: str, value: Any) -> None:
        """Replace a public attribute, after the constructor has run."""
        if self._keepsArguments and self._builtIn and name in (parameters := parametersOf(type(self))):
            arguments = {key: getattr(self, key) for key in parameters} | {name: value}
            checked = getattr(type(self)(**arguments), name)
            isFit = type(checked) is type(value) and getattr(checked, "dtype", None) == getattr(value, "dtype", None)
            value = value if isFit else checked  # The program may go on to write to its array.
        object.__setattr__(self, name, value)

    def _noteCall(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Called with the arguments of the object's own constructor, before that runs."""

    def _afterConstruction(self) -> None:
        """Called once the object's own constructor has run."""

    def _publicSettings(self) -> Iterator[tuple[str, Any]]:
        """The public attributes that a program might mean to change."""
        for name in dir(self):
            if not name.startswith("_") and name not in (*self._addedAttributes, *getattr(self, "_transients", ())):
                member = getattr(type(self), name, None)
                if not isinstance(member, property) or (member.fset is not None and self._builtIn):
                    yield name, getattr(self, name, None)

    def _refuseMisspelt(self, name: str, value: Any) -> None:
        if meant := self._meantBy(name, value):
            message = f"it has no setting {name!r}, so that would change nothing; did you mean {meant!r}?"
            if self._builtIn:
                raise self._refusal(f"{self}: {message}")
            warnOnce(self, name, message)  # A subclass may have a use for it.

    def _checkNewName(self, name: str, value: Any) -> None:
        self._refuseMisspelt(name, value)
        if self._builtIn and self._looksLikeSetting(name, value):
            cure = "give it as an argument instead" if self._isArgument(name) else "start the name of a note with _"
            warnOnce(self, name, f"it has no setting {name!r}, so assigning one changes nothing; {cure}")

    def _looksLikeSetting(self, name: str, value: Any) -> bool:
        if self._isArgument(name):
            return not isinstance(value, list | dict)
        return not self._holdsNotes and (isinstance(value, NUMBERS) or _bare(name) in LACKING)

    def _isArgument(self, name: str) -> bool:
        return _bare(name) in map(_bare, parametersOf(type(self)))

    def _meantBy(self, name: str, value: Any) -> str | None:
        import difflib

        word, settings = _bare(name), dict(self._publicSettings())
        for key, held in settings.items() if self._builtIn and not self._holdsNotes else ():
            if word in OTHER_NAMES.get(key, "").split() and not inspect.ismethod(held):
                return key
        alike = {_bare(key): key for key, held in settings.items() if _couldReplace(value, held, self._builtIn)}
        for bare, key in alike.items():
            if word == bare or word in OTHER_NAMES.get(key, "").split():
                return key
        # A longer name, such as baseLearnRate, is more likely a note than a slip.
        close = difflib.get_close_matches(word, [bare for bare in alike if bare not in word], 1, LEAST_LIKENESS)
        return alike[close[0]] if close else None


@functools.lru_cache(maxsize=256)
def signatureOf(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


def parametersOf(cls: type) -> list[str]:
    return list(signatureOf(cls.__init__).parameters)[1:]  # type: ignore[misc]


def laterOptionsOf(cls: type) -> dict[str, Any]:
    """A built-in layer's keyword-only arguments, with their defaults. Older files and pickles have none of them."""
    parameters = signatureOf(cls.__init__).parameters.values()  # type: ignore[misc]
    return {item.name: item.default for item in parameters if item.kind is item.KEYWORD_ONLY}


def _watched(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def construct(self: Configurable, /, *args: Any, **kwargs: Any) -> None:
        if self._isBuilding:  # A subclass's constructor is calling.
            return init(self, *args, **kwargs)
        if type(self).__init__ is construct:
            self._noteCall(args, kwargs)
        vars(self)["_isBuilding"] = True
        try:
            init(self, *args, **kwargs)
            return self._afterConstruction()
        finally:
            vars(self).pop("_isBuilding", None)

    return construct


def _bare(name: str) -> str:
    return name.replace("_", "").lower()


def _couldReplace(value: Any, held: Any, countsAnyKind: bool) -> bool:
    """A list of `errors` beside the `error` is no slip, whereas a number beside a number may be."""
    if isinstance(value, NUMBERS) and isinstance(held, NUMBERS):
        return True
    if not countsAnyKind or inspect.ismethod(held) or value is None:
        return False
    if isinstance(held, tuple):
        return isinstance(value, (tuple, *NUMBERS))
    if isinstance(value, (*NUMBERS, list)):
        return False
    return held is None or type(value) is type(held) or (hasattr(type(value), "shape") and hasattr(type(held), "shape"))
