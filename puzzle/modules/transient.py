"""Attributes that a pass leaves on a module, and that a handler may drop to save memory."""

from typing import Any

from puzzle.errors import ModuleError


class Transient:
    """Declares such an attribute on a module class: `mask: Any = Transient()`.

    The value lives in the instance, which hides this descriptor, so reading it costs nothing. Only when
    it was deleted does a read arrive here, and get an explanation instead of a stale array.
    """

    def __set_name__(self, owner: Any, name: str) -> None:
        self.name = name
        owner._transients = (*getattr(owner, "_transients", ()), name)

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return self
        raise ModuleError(
            f"{module}: its `{self.name}` was fused away or freed in the middle of this step; "
            "give the handler fuse=False to keep every module's arrays"
        )
