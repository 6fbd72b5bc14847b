"""Finding the forward line behind a NaN."""

from __future__ import annotations

from minifw.core.state import Mode, state


class detect_anomaly(Mode):
    """Within a `with` block, backward stops at the first NaN and names the forward line behind it.

    Forward must run in the block too. It is slow, and compiled functions run eagerly.
    """

    def __init__(self) -> None:
        super().__init__(detects_anomalies=True)


class set_detect_anomaly(Mode):
    """Turn `detect_anomaly` on or off: at once if just called, or for a `with` block."""

    def __init__(self, mode: bool) -> None:
        super().__init__(detects_anomalies=bool(mode))
        super().__enter__()

    def __enter__(self) -> None:
        pass


def is_anomaly_enabled() -> bool:
    return state.detects_anomalies
