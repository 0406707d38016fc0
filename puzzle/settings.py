"""Switches for the whole process. Only `puzzle.compat` changes them, on behalf of PuzzleLib's `Config`."""

__all__: list[str] = []

globalEvalMode = False  # New modules start in eval mode, and new variables get no gradient.
disableModuleCompatChecks = False  # Sequential accepts an in-place module after one that needs its output.
showWarnings = True
defaultWc = 1.0  # What `Variable.wc` reads until it is set.
