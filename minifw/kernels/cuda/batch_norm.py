from typing import Any

PLANNERS: dict[str, Any] = {}
