from faults.conftest import layout, traces

__all__ = ["layout", "traces"]
