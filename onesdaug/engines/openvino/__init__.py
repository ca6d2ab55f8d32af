"""The OpenVINO backend. Import the library through this package, as `ov`, and never directly.

`import openvino` sends a usage event through the `openvino_telemetry` package. When that package
cannot be imported, OpenVINO uses a stub of its own that sends nothing.
"""

import sys

sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino as ov  # noqa: E402

__all__ = ["ov"]
