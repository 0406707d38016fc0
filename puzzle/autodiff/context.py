"""Devices, as MinPy and Aurora spell them."""

from dataclasses import dataclass
from typing import Self

from puzzle.core import devices
from puzzle.errors import DeviceError


@dataclass(frozen=True, repr=False)
class Context:
    """A device. `with context:` makes it the current one, for the rest of puzzle too."""

    device: devices.Device

    def __repr__(self) -> str:
        return "cpu(0)" if self.device is devices.CPU else f"gpu({str(self.device).partition(':')[2]})"

    def __enter__(self) -> Self:
        self.device.__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        self.device.__exit__(*details)


def cpu(device_id: int = 0) -> Context:
    """The CPU. There is one, whatever the number."""
    return Context(devices.CPU)


def gpu(device_id: int = 0) -> Context:
    """A GPU. It is an error if there is none of that number."""
    return Context(devices.gpu(device_id))


def current_context() -> Context:
    """Where new arrays are made."""
    return Context(devices.currentDevice())


def set_context(ctx: Context | devices.Device) -> None:
    """Choose the device for everything outside a `with`."""
    devices.chooseDefault(deviceOf(ctx))


def deviceOf(ctx: Context | devices.Device | None) -> devices.Device:
    device = devices.currentDevice() if ctx is None else ctx.device if isinstance(ctx, Context) else ctx
    if not isinstance(device, devices.Device):
        raise DeviceError(f"expected cpu() or gpu(n), got {ctx!r}")
    return device
