"""Running a net over data. Users reach it through `puzzle.handlers`."""
