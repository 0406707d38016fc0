"""Holding both sides to AVX2, and finding out what PyTorch's libraries then use."""

import os
import re
import subprocess
import sys

PEER_LIMITS = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "TORCHINDUCTOR_CPP_MARCH": "haswell",
}
PROBE = "import torch; x = torch.ones(8, 8, 64, 64); torch.conv2d(x, x[..., :3, :3]); x[0, 0] @ x[0, 0]"


def hold() -> None:
    """For this process, if it has compiled nothing yet, and all that it starts."""
    os.environ.update(PEER_LIMITS, PUZZLE_CFLAGS=f"{os.environ.get('PUZZLE_CFLAGS', '')} -march=haswell")


def torchInstructions() -> str:
    """ATen's, and under a limit oneDNN's and MKL's, which show only in their logs. MKL names none on AMD."""
    import torch

    found = [str(torch.backends.cpu.get_cpu_capability())]
    if PEER_LIMITS.keys() & os.environ.keys():
        verbose = {**os.environ, "ONEDNN_VERBOSE": "1", "MKL_VERBOSE": "1"}
        log = subprocess.run([sys.executable, "-c", PROBE], env=verbose, capture_output=True, text=True).stdout
        for library, pattern in (("oneDNN", r"cpu,isa:(.*)"), ("MKL", r"64 architecture (.*?), \w+ [\d.]+GHz")):
            found.append(f"{library}: {match[1] if (match := re.search(pattern, log)) else 'unknown'}")
    return "; ".join(found)
