"""The rows of the op table. Each holds the only derivative of its operation."""

__all__: list[str] = []
