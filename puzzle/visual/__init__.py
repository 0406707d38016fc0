"""Pictures of nets, filters and results."""

__all__: list[str] = []
