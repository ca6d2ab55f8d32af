"""Videos as phones and cameras save them."""

import sys
from pathlib import Path

import av
import numpy as np
import pytest

from onesdaug.bundle.pocket import unpack_pocket_bundle
from onesdaug.errors import InputError
from onesdaug.inputs.folders.listing import images_under
from onesdaug.inputs.reader import Reader
from onesdaug.inputs.video import Video, VideoSource, sampling
from onesdaug.inputs.video.clips import as_jpeg, frame_file, frame_name
from onesdaug.inputs.video.sampling import spaced_frames
from tests.support.commands import run
from tests.support.pictures import garment
from tests.support.videos import ffmpeg, scene, write_video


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


@pytest.mark.parametrize("name", ["late-index.mp4", "early-index.mp4", "a.mkv", "a.avi", "a.flv"])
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


def test_enroll_and_classify_take_videos(tmp_path, monkeypatch):
    monkeypatch.setenv("ONESDAUG_BUNDLE", str(unpack_pocket_bundle(tmp_path / "bundle").folder))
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


@pytest.fixture(scope="module")
def minute(tmp_path_factory):
    """A folder with a minute of moving picture, in which every frame differs."""
    folder = tmp_path_factory.mktemp("minute")
    ffmpeg("-f lavfi -i testsrc2=160x96:10:60 -g 15 -preset veryfast a.mp4", folder)
    return folder


@pytest.fixture
def decoded(monkeypatch):
    """The packets that have been given to a decoder."""
    packets, decode = [], Video._decode
    monkeypatch.setattr(Video, "_decode", lambda *a: packets.append(a[1]) or decode(*a))
    return packets


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("kind", ["mp4", "mkv", "ts", "flv"])
def test_sampling_skips_most_frames_and_takes_those_that_ffmpeg_does(
    kind, is_large, minute, decoded, monkeypatch
):
    """They are also the frames, to the last bit, that stored enrolments know by their ids."""
    monkeypatch.setattr(sampling, "_SURVEY_PACKETS", 100 if is_large else 1000)
    ffmpeg(f"-i a.mp4 -c copy b.{kind}", minute)
    path, wanted = minute / f"b.{kind}", "select=not(mod(n\\,100))"
    oracle = ffmpeg(f"-i a.mp4 -vf {wanted} -vsync 0 -f rawvideo -", minute)
    frames = list(spaced_frames(path, 6))
    assert [frame.seconds for frame in frames] == pytest.approx(range(0, 60, 10), abs=0.25)
    if kind != "flv":  # It states a length that is two frames too long.
        assert b"".join(frame.raw.to_ndarray().tobytes() for frame in frames) == oracle
    assert len(decoded) < 100
    shuffled = [frame.seconds for frame in spaced_frames(path, 6, in_order=False)]
    assert sorted(shuffled) == [frame.seconds for frame in frames]
    for frame in frames[::5]:
        assert frame_file(Path(frame_name(path, frame.seconds))) == as_jpeg(frame)
    with pytest.raises(InputError, match=r"no frame at 3\.05"):
        frame_file(Path(f"{path}#t=3.05"))


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("how", ["-f h264", "-f mpegts", "-live 1 -f matroska"])
def test_the_limit_holds_and_the_end_is_reached_whatever_length_is_stated(
    how, is_large, minute, monkeypatch
):
    monkeypatch.setattr(sampling, "_SURVEY_PACKETS", 100 if is_large else 10_000)
    loops = (1, 3) if "mpegts" in how else (3, 1)
    part = ffmpeg(f"-stream_loop {loops[0] - 1} -i a.mp4 -c copy {how} -", minute)
    (path := minute / "long").write_bytes(part * loops[1])
    times = [frame.seconds for frame in spaced_frames(path, 20)]
    assert 18 <= len(times) <= 20
    assert np.diff([*times, 180]).max() < 20


def test_a_frame_that_stands_is_sampled_even_if_it_came_just_after_another(minute):
    ffmpeg("-i a.mp4 -vf select=eq(n\\,0)+eq(n\\,3)+eq(n\\,50) -vsync vfr bursts.mkv", minute)
    assert [frame.seconds for frame in spaced_frames(minute / "bursts.mkv")] == [0, 0.3, 5]


def test_damage_in_the_middle_is_named_after_the_rest_has_been_read(minute):
    data, times = bytearray((minute / "a.mp4").read_bytes()), []
    with av.open(minute / "a.mp4") as container:
        entry = container.streams.video[0].index_entries[300]
        data[entry.pos : entry.pos + entry.size] = b"\xff" * entry.size
    (path := minute / "damaged.mp4").write_bytes(data)
    with pytest.raises(InputError, match=r"damaged at 29\.\d seconds"):
        times.extend(frame.seconds for frame in spaced_frames(path))
    assert times[-1] == 59


def test_a_recording_that_lost_its_power_is_read_to_its_last_whole_frame(minute):
    whole = ffmpeg("-i a.mp4 -c copy -f mpegts -", minute)
    (path := minute / "cut.ts").write_bytes(whole[: len(whole) // 2])
    assert 28 <= len(list(spaced_frames(path))) <= 32


def test_a_macs_camera_is_asked_again_when_no_frame_is_ready(minute, monkeypatch):
    container = av.open(minute / "a.mp4")

    class Camera:
        def __getattr__(self, name):
            return getattr(container, name)

        def __enter__(self):
            return self

        def __exit__(self, *error):
            container.close()

        def demux(self):
            yield next(container.demux())
            raise av.error.BlockingIOError(35, "Resource temporarily unavailable")

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(av, "open", lambda *arguments, **more: Camera())
    with VideoSource("0").opened() as video:
        frames = video.frames()
        assert [next(frames).seconds for _ in range(3)] == [0, 0.1, 0.2]


def test_a_folder_gives_what_watch_opens_and_says_what_it_passed_over(minute, tmp_path, heard):
    read = "a.ts b.flv c.h264 camera.001 dive.jpg dive.mp4 IMG_1.HEIC IMG_2.jpg".split()
    for name in [*read, "IMG_1_HEVC.MOV", "img_2.mov", "dive.mp4.bak", "song.mp3"]:
        if name.lower().endswith(("jpg", "heic")):
            garment().save(tmp_path / name, "JPEG")
        elif name == "song.mp3":
            ffmpeg("-f lavfi -i sine=d=1 -i dive.jpg -map 0 -map 1 song.mp3", tmp_path)
        else:
            seconds, kind = 3 if "_" in name else 12, "-f mpegts" * name.endswith(("001", "bak"))
            ffmpeg(f"-i a.mp4 -c copy -t {seconds} {kind} {tmp_path / name}", minute)
    (tmp_path / "script.ts").write_text("export const answer = 42;\n")
    found = [path.name for path in images_under([tmp_path], Reader(videos=True))]
    assert found == sorted(read)
    assert set(heard.notes) == {
        f"Passed over the clips of Live Photos: {tmp_path}/IMG_1_HEVC.MOV and 1 more.",
        f"Passed over files that are not images: {tmp_path}/dive.mp4.bak and 2 more.",
    }
