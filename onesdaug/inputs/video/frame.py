"""A decoded frame, and the picture that a player would show for it."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageFilter

if TYPE_CHECKING:
    import av

_PQ, _HLG = 16, 18
"""The two HDR transfer functions, by their numbers in ITU-T H.273."""
_WHITE_NITS = 203
"""The light of a white sheet in HDR video, by ITU-R BT.2408. It is SDR's white."""
_KNEE = 0.75
"""Light above this share of white is compressed, so that highlights keep some detail."""
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


@dataclass(frozen=True)
class Frame:
    """One decoded frame. It is converted to RGB only if it is asked for."""

    seconds: float
    """Its time after the first frame."""
    raw: av.VideoFrame
    pixel_aspect: float = 1.0
    """The width of a stored pixel, over its height."""
    _converting: threading.Lock = field(default_factory=threading.Lock, repr=False, compare=False)
    """PyAV changes a frame's tags as it converts it, and several threads may want the picture."""

    @property
    def size(self) -> tuple[int, int]:
        """Its width and height in square pixels, before it is turned."""
        return round(self.raw.width * self.pixel_aspect), self.raw.height

    def picture(self, longest: int | None = None) -> Image.Image:
        """Return it as it is meant to be seen, in SDR RGB, perhaps shrunk to a `longest` side."""
        raw = self.raw
        scale = min(1, (longest or math.inf) / max(self.size))
        width, height = (max(1, round(side * scale)) for side in self.size)
        how = {"interpolation": "AREA", "src_color_range": raw.color_range, "threads": 1}
        with self._converting:
            rgb = _scaler(threading.get_ident(), width, height).reformat(
                raw, width, height, "rgb24", **how
            )
        picture = Image.fromarray(_oriented(rgb.to_ndarray(), raw))
        return picture.filter(_to_sdr(raw.color_trc)) if raw.color_trc in (_PQ, _HLG) else picture


@lru_cache(16)
def _scaler(thread: int, width: int, height: int) -> Any:
    """Return a thread's scaler for one size. Setting one up takes as long as converting a frame."""
    from av.video.reformatter import VideoReformatter

    return VideoReformatter()


def _oriented(pixels: np.ndarray, raw: av.VideoFrame) -> np.ndarray:
    """Turn and mirror pixels as the frame's display matrix says, to the nearest quarter turn."""
    from av.sidedata.sidedata import SideDataContainer

    # In PyAV 18.0, `raw.side_data` makes a cycle, which keeps the pixels until a collection.
    matrix = SideDataContainer(raw).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return pixels
    # The stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    across, down = a, d
    if abs(b) > abs(a):
        pixels, across, down = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]


@cache
def _to_sdr(transfer: int) -> ImageFilter.Color3DLUT:
    """Return the table from HDR's RGB to SDR's, by the formulas of ITU-R BT.2100.

    FFmpeg's scaler can do this too, but it takes seconds to set up for each size of picture.
    """
    steps = np.linspace(0, 1, 52)  # Every fifth of the 256 levels.
    if transfer == _PQ:
        root = steps ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        nits = 10_000 * ratio ** (1 / 0.1593017578125)
    else:
        upper = (np.exp((steps - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = 1000 * np.where(steps <= 0.5, steps**2 / 3, upper) ** 1.2
    blue, green, red = np.meshgrid(*[nits / _WHITE_NITS] * 3, indexing="ij")
    light = np.maximum(np.stack([red, green, blue], -1) @ _BT2020_TO_BT709.T, 0)
    over = np.maximum(light - _KNEE, 0)
    light += over / (1 + over / (1 - _KNEE)) - over
    return ImageFilter.Color3DLUT(len(steps), (light ** (1 / 2.4)).astype(np.float32))
