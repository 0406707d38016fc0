"""Switches for the whole process."""

tf32 = False
winograd = True
replay = True
graphs = False  # Replay on a GPU.
mostThreads: int | None = None  # This rank's share of a host's cores.

# Only `puzzle.compat` changes these, on behalf of PuzzleLib's `Config`.
globalEvalMode = False  # New modules start in eval mode, and new variables get no gradient.
disableModuleCompatChecks = False  # Sequential accepts an in-place module after one that needs its output.
showWarnings = True
defaultWc = 1.0  # What `Variable.wc` reads until it is set.
