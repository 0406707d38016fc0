"""The tuned CPU kernels: C sources in `src/`, the machinery that compiles them, and their bindings."""

__all__: list[str] = []
