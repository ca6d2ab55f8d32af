"""Reading the frames of a video file, a stream or a camera, with PyAV.

A `VideoSource` opens as a `Video`, which decodes its packets into `Frame`s on one clock. `sampling`
takes a few frames of a recording without decoding the rest.
"""

from onesdaug.inputs.video.decoder import Video
from onesdaug.inputs.video.frame import Frame
from onesdaug.inputs.video.source import VideoSource

__all__ = ["Frame", "Video", "VideoSource"]
