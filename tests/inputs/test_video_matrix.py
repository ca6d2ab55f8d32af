"""What must hold on every PyAV that we allow. It needs neither `conftest.py` nor torch."""

from onesdaug.inputs.clips import spaced_frames
from tests.support.videos import scene, write_video


def test_a_video_opens_even_if_its_title_is_not_utf_8(tmp_path):
    path = write_video(
        tmp_path / "a.mkv", [scene("coat")] * 20, prepare=lambda s: s.metadata.update(title="cafe")
    )
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert [frame.seconds for frame in spaced_frames(path)] == [0, 1]
