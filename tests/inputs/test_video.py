"""Videos as phones and cameras save them."""

import av
import numpy as np
import pytest

from onesdaug.errors import InputError
from onesdaug.inputs.clips import spaced_frames
from onesdaug.inputs.video import VideoSource
from tests.support.commands import run
from tests.support.pictures import garment
from tests.support.videos import scene, write_video


def test_a_phones_rotation_is_honoured(tmp_path):
    upright = scene("coat", "sneaker")
    # A phone that is held upright stores its picture a quarter turn anticlockwise, and says -90.
    write_video(
        tmp_path / "a.mp4", [np.rot90(upright)] * 2, prepare=lambda s: s.set_display_rotation(-90)
    )
    found = np.asarray(next(spaced_frames(tmp_path / "a.mp4")).picture(), int)
    assert np.abs(found - upright).mean() < 3


@pytest.mark.parametrize(
    ("colour_range", "colourspace", "yuv"),
    [(1, 1, (78, 102, 191)), (2, 1, (73, 99, 200)), (1, 5, (91, 95, 193)), (2, 5, (87, 90, 202))],
)
@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9"])
def test_the_range_and_the_matrix_are_honoured(colour_range, colourspace, yuv, codec, tmp_path):
    """The values are those of RGB (186, 44, 19) in BT.709 and BT.601, limited and full."""
    frame = av.VideoFrame(32, 32, "yuv420p")
    for plane, value in zip(frame.planes, yuv, strict=True):
        plane.update(bytes([value]) * plane.buffer_size)
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream(codec, 10, {"crf": "4"}, width=32, height=32)
        for tagged in (frame, stream.codec_context):
            tagged.color_range, tagged.colorspace = colour_range, colourspace
        container.mux([*stream.encode(frame), *stream.encode()])
    found = next(spaced_frames(tmp_path / "a.mkv")).picture().getpixel((9, 9))
    assert found == pytest.approx((186, 44, 19), abs=5)


@pytest.mark.parametrize("name", ["late-index.mp4", "early-index.mp4", "a.mkv", "a.avi"])
def test_a_file_that_is_cut_off_is_refused(name, tmp_path):
    frames = list(np.random.default_rng(0).integers(0, 255, (60, 32, 32, 3), np.uint8))
    options = {"movflags": "faststart"} if "early" in name else None
    path = write_video(tmp_path / name, frames, options=options)
    assert len(list(spaced_frames(path))) == 6
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="whole"):
        list(spaced_frames(path))


@pytest.mark.parametrize("name", ["notes.txt", "notes.mp4", "photo.png", "photo.jpg"])
def test_a_file_that_is_no_video_is_refused(name, tmp_path):
    path = tmp_path / name
    garment().save(path) if "photo" in name else path.write_text("Some words.\n" * 500)
    with pytest.raises(InputError, match="a video"):
        list(spaced_frames(path))


@pytest.mark.parametrize(
    "address",
    [
        "rtsp://me:secret@host:554/live",
        "rtsp://me:se/cr@et?secret@host/live",
        "http://host/video?user=me&pwd=secret",
        "http://host/video?pwd=a@secret",
        "rtsp://host/user=me_password=secret_channel=1",
        "me:secret@host/live",
    ],
)
def test_an_address_is_shown_without_its_password(address):
    assert "se" not in str(VideoSource(address))


def test_enroll_and_classify_take_videos(cpu_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("ONESDAUG_BUNDLE", str(cpu_bundle.folder))
    monkeypatch.chdir(tmp_path)
    for name in ("dress", "sneaker"):
        (tmp_path / "examples" / name).mkdir(parents=True)
        write_video(f"examples/{name}/clip.mov", [scene(name)] * 10)
    garment("dress").save("examples/dress/live.jpg")
    write_video("examples/dress/live.mov", [scene("coat")] * 10)
    run("enroll", "examples", "--out", "c.zip", "--views", 0).succeeded()
    write_video("coat.mp4", [scene("coat")] * 10)
    classes = run("enroll", "coat.mp4", "--label", "coat", "--out", "c.zip", "--json").json()[
        "classes"
    ]
    assert [one["name"] for one in classes["dress"]] == ["clip.mov#t=0.00", "live.jpg"]
    write_video("day.mp4", [scene("coat")] * 10 + [scene("sneaker")] * 15)
    found = run("classify", "c.zip", "day.mp4", "--json").json()["predictions"]
    assert [(one["image"], one["label"]) for one in found] == [
        ("day.mp4#t=0.00", "coat"),
        ("day.mp4#t=1.00", "sneaker"),
        ("day.mp4#t=2.00", "sneaker"),
    ]
