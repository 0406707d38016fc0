"""python -m tools.wheels [platform ...]: build wheels with the kernels in them. It needs the extra `wheels`."""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

from puzzle.backends.cpu import prebuilt
from tools.wheels.libraries import ROOT, buildLibraries
from tools.wheels.platforms import PLATFORMS, Platform

PURE = "pure"
TOOLS = ("ziglang", "hatchling", "wheel")


def buildWheel(platform: Platform | None, folder: Path) -> Path:
    """The pure wheel, with the platform's libraries and tag if one is given."""
    with tempfile.TemporaryDirectory() as work:
        _run("hatchling", "build", "--target", "wheel", "--directory", work)
        (wheel,) = Path(work).glob("*.whl")
        _run("wheel", "unpack", wheel, "--dest", Path(work, "unpacked"))
        (tree,) = Path(work, "unpacked").iterdir()
        tag = "any" if platform is None else platform.tag
        if platform is not None:
            buildLibraries(platform, tree / prebuilt.FOLDER.relative_to(ROOT))
            (description,) = tree.glob("*.dist-info/WHEEL")
            text = description.read_text(encoding="utf-8").replace("Purelib: true", "Purelib: false")
            description.write_text(text.replace("none-any", f"none-{tag}"), encoding="utf-8")
        folder.mkdir(parents=True, exist_ok=True)
        _run("wheel", "pack", tree, "--dest-dir", folder.resolve())
        return folder / wheel.name.replace("none-any", f"none-{tag}")


def _run(module: str, *arguments: str | Path) -> None:
    result = subprocess.run([sys.executable, "-m", module, *arguments], cwd=ROOT, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{module} failed: {result.stdout}{result.stderr}")


def main() -> None:
    names = [*PLATFORMS, PURE]
    parser = argparse.ArgumentParser(prog="python -m tools.wheels", description=__doc__)
    parser.add_argument("platforms", nargs="*", metavar="platform", help=f"of {', '.join(names)}; all by default")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--out", type=Path, default=ROOT / "dist", help="the folder for the wheels; by default, dist")
    where.add_argument("--in-place", action="store_true", help="make no wheel, but give this checkout the libraries")
    options = parser.parse_args()
    if unknown := [name for name in options.platforms if name not in names]:
        parser.error(f"there is no platform {unknown[0]!r}; choose from {', '.join(names)}")
    if not all(map(importlib.util.find_spec, TOOLS)):
        parser.error('it needs the extra `wheels`: pip install --editable ".[wheels]"')

    for name in options.platforms or names:
        if not options.in_place:
            wheel = buildWheel(PLATFORMS.get(name), options.out)
            print(f"{wheel}: {wheel.stat().st_size / 1e6:.2f} MB", flush=True)
        elif name != PURE:
            buildLibraries(PLATFORMS[name], prebuilt.FOLDER)
            print(f"{name}: in {prebuilt.FOLDER}", flush=True)


if __name__ == "__main__":
    main()
