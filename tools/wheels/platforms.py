"""The platforms that get a wheel."""

import sys
from dataclasses import dataclass

from puzzle.backends.cpu.compiler import architecture

# zig's name for the processors that have each instruction set of puzzle/backends/cpu/prebuilt.py.
# clang would make gathers and scatters of strided loops, and many processors run those in microcode.
PROCESSORS = {
    "SSE2": "x86_64",
    "AVX2": "x86_64_v3+prfchw",
    "AVX-512": "x86_64_v4+prfchw+prefer_no_gather+prefer_no_scatter",
    "NEON": "baseline",
}


@dataclass(frozen=True)
class Platform:
    system: str  # As in `sys.platform`.
    machine: str
    target: str  # zig's, with the oldest system that the libraries load on. The `tag` must promise the same.
    tag: str
    instructionSets: tuple[str, ...]


PLATFORMS = {
    "linux-x86_64": Platform(
        "linux", "x86_64", "x86_64-linux-gnu.2.17", "manylinux_2_17_x86_64", ("SSE2", "AVX2", "AVX-512")
    ),
    "linux-arm64": Platform("linux", "aarch64", "aarch64-linux-gnu.2.17", "manylinux_2_17_aarch64", ("NEON",)),
    # macOS turns on AVX-512's registers only at their first use, so it looks as if it did not support them.
    "macos-x86_64": Platform("darwin", "x86_64", "x86_64-macos.11.0", "macosx_11_0_x86_64", ("SSE2", "AVX2")),
    "macos-arm64": Platform("darwin", "aarch64", "aarch64-macos.11.0", "macosx_11_0_arm64", ("NEON",)),
    "windows-x86_64": Platform("win32", "x86_64", "x86_64-windows-gnu", "win_amd64", ("SSE2", "AVX2", "AVX-512")),
}


def ownPlatform() -> str:
    """The name of the one that this process runs on."""
    for name, platform in PLATFORMS.items():
        if (platform.system, platform.machine) == (sys.platform, architecture()):
            return name
    raise LookupError(f"there is no wheel for {sys.platform} on {architecture()}")
