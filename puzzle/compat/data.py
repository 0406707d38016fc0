"""Names."""

from typing import Any

NAMES: dict[str, dict[str, Any]] = {}
