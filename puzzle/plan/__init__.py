"""From the ops that a net's Python notes to the work: the trace, its plan, the reverse pass and replay."""

__all__: list[str] = []
