"""One scene, as phones, dash cameras and recorders save it, must always give the same events.

ffmpeg writes each form. This runs on every PyAV that we allow, so it needs neither `conftest.py`
nor torch.
"""

import io
import struct
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import onesdaug
from onesdaug.bundle.pocket import unpack_pocket_bundle
from onesdaug.errors import InputError
from onesdaug.inputs.video import VideoSource
from onesdaug.inputs.video.sampling import spaced_frames
from tests.support.commands import run
from tests.support.pictures import photo
from tests.support.videos import ffmpeg, scene, write_video

STATES = [(0, "dress"), (2, "sneaker"), (4, "dress")]
H264 = "-c:v libx264 -preset veryfast -crf 14 -g 10"
HEVC = "-c:v libx265 -preset ultrafast -x265-params log-level=none:crf=14:keyint=15"
SOUND = "-f lavfi -i sine=duration=9"
HDR = (
    "-vf format=gbrp,zscale=tin=709:pin=709:min=gbr:rin=pc:t={0}:p=2020:m=2020_ncl:r=tv:npl=203,"
    "format=yuv420p10le -color_trc {0} -color_primaries bt2020 -colorspace bt2020nc " + HEVC
)
FORMS = {
    **dict.fromkeys("a.mp4 a.mov a.mkv a.ts a.m2ts a.flv a.avi a.3gp a.h264".split(), "-c copy"),
    "recording.001": "-c copy -f mpegts",
    "a.asf": f"{H264} -bf 0",
    "hevc.mp4": HEVC,
    "a.hevc": HEVC,
    "vp9.webm": "-c:v libvpx-vp9 -deadline realtime -cpu-used 8 -crf 10 -b:v 0",
    "av1.mp4": "-c:v libaom-av1 -usage realtime -cpu-used 8 -crf 10",
    "mjpeg.avi": "-c:v mjpeg -q:v 2",
    "mpeg4.avi": "-c:v mpeg4 -q:v 2 -bf 2",
    "a.mpg": "-c:v mpeg2video -q:v 2 -bf 2 -r 25",
    "a.mjpeg": "-q:v 2 -r 25",
    "a.wmv": "-q:v 2",
    "prores.mov": "-c:v prores",
    # Where the clock starts, and what the file says of its length.
    "late.mp4": "-c copy -output_ts_offset 600 -movflags frag_keyframe+empty_moov+frag_discont",
    "late.mkv": "-c copy -output_ts_offset 4",
    "late.flv": "-c copy -output_ts_offset 3600",
    "clock-wraps.ts": "-c copy -output_ts_offset 95440",
    "unfinished.mkv": "-c copy -live 1",
    "sound-runs-on.flv": f"{SOUND} -c:v copy -c:a aac",
    "sound-runs-on.mkv": f"{SOUND} -c:v copy -c:a pcm_alaw",
    "cover-first.mkv": "-i dress.png -map 1 -map 0 -c:v:0 mjpeg -c:v:1 copy",
    "thumbnail-first.mov": f"-i sneaker.png -map 1 -map 0 {H264} -pix_fmt yuv420p",
    "small-stream-first.ts": f"-map 0 -map 0 -filter:v:0 scale=32:32,hflip {H264}",
    # Frame rates.
    "ntsc.mp4": f"-vf fps=30000/1001 {H264}",
    "sixty.mkv": f"-vf fps=60 {H264}",
    "every-2s.mp4": f"-vf fps=1/2 {H264}",
    "on-change.mkv": f"-vf select=not(mod(n\\,20)) -vsync vfr {H264}",
    "bursts.mp4": f"-vf select=lt(mod(n\\,20)\\,3)+eq(n\\,59) -vsync vfr {H264}",
    # Shapes and colours.
    "narrow-pixels.mp4": f"-vf scale=144:96,setsar=4/3 {H264}",
    "narrow-pixels.ts": f"-vf scale=96:96,setsar=2 {H264}",
    "interlaced.mts": f"-flags +ildct+ilme {H264}",
    "full-range.mp4": f"-pix_fmt yuvj420p {H264}",
    "bt709.mp4": f"-vf scale=out_color_matrix=bt709 -colorspace bt709 {H264}",
    "ten-bits.mp4": f"-pix_fmt yuv422p10le {H264}",
    "hlg.mov": HDR.format("arib-std-b67"),
    "pq.mp4": HDR.format("smpte2084"),
}
# How the picture is stored, and the a, b, c and d of the matrix that undoes it.
TURNS = {
    "hflip": (-1, 0, 0, 1),
    "vflip": (1, 0, 0, -1),
    "hflip,vflip": (-1, 0, 0, -1),
    "transpose=cclock": (0, 1, -1, 0),
    "transpose=clock": (0, -1, 1, 0),
    "transpose=cclock_flip": (0, 1, 1, 0),
    "transpose=clock_flip": (0, -1, -1, 0),
}


def shot(name):
    """A garment on the left, and a photo in colour on the right."""
    return np.hstack([scene(name), np.asarray(photo((96, 96)))])


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    """A folder that has the scene, and a function that gives a video's states."""
    folder = tmp_path_factory.mktemp("matrix")
    unpack_pocket_bundle(folder / "bundle")
    for name in ("dress", "sneaker"):
        Image.fromarray(shot(name)).save(folder / f"{name}.png")
        given = ("--label", name, "--region", 0, 0, 0.5, 1, "--views", 0)
        where = ("--out", folder / "left.zip", "--bundle", folder / "bundle")
        run("enroll", folder / f"{name}.png", *given, *where).succeeded()
    (folder / "scene.rgb").write_bytes(b"".join(shot(n).tobytes() * 20 for _, n in STATES))
    raw = "-f rawvideo -pix_fmt rgb24 -s 192x96 -r 10 -i scene.rgb"
    ffmpeg(f"{raw} {H264} -pix_fmt yuv420p scene.mp4", folder)
    with onesdaug.load_bundle(folder / "bundle") as bundle:
        yield folder, lambda path: onesdaug.Watch(path, folder / "left.zip", bundle=bundle)


@pytest.fixture
def watch(studio, monkeypatch):
    monkeypatch.chdir(studio[0])
    return studio[1]


def assert_states(events, expected=STATES):
    events = list(events)
    assert [event.label for event in events] == [label for _, label in expected]
    assert [event.seconds for event in events] == pytest.approx([t for t, _ in expected], abs=0.25)


def assert_is_the_scene(watch, name):
    assert_states(watch(name))
    frames = list(spaced_frames(Path(name), most=3))
    assert [frame.seconds for frame in frames] == pytest.approx([0, 2, 4], abs=0.25)
    for frame, (_, label) in zip(frames, STATES, strict=True):
        assert np.abs(np.asarray(frame.picture(), int) - shot(label)).mean() < 4


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_states_and_pictures(name, watch):
    ffmpeg(f"-i scene.mp4 {FORMS[name]} {name}")
    assert_is_the_scene(watch, name)


@pytest.mark.parametrize("stored", TURNS)
def test_a_turned_or_mirrored_video_is_shown_as_ffmpeg_shows_it(stored, watch):
    ffmpeg(f"-i scene.mp4 -vf {stored} {H264} turned.mp4")
    data, (a, b, c, d) = bytearray(Path("turned.mp4").read_bytes()), TURNS[stored]
    matrix = [value << 16 for value in (a, b, 0, c, d)]
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, *matrix)
    Path("turned.mp4").write_bytes(data)
    shown = Image.open(io.BytesIO(ffmpeg("-i turned.mp4 -frames 1 -f image2pipe -c:v png -")))
    ours = next(spaced_frames(Path("turned.mp4"))).picture()
    assert np.abs(np.asarray(ours, int) - np.asarray(shown)).mean() < 1
    assert_is_the_scene(watch, "turned.mp4")


def test_a_cover_picture_is_not_the_video(watch):
    ffmpeg("-i sneaker.png -i scene.mp4 -map 0 -map 1 -c copy -disposition:0 attached_pic c.mp4")
    assert_is_the_scene(watch, "c.mp4")


def test_a_dahua_recording_is_read(watch):
    ffmpeg(f"-i scene.mp4 {H264} -bf 0 dahua.h264")
    with av.open("dahua.h264") as container, open("a.dav", "wb") as file:
        for n, packet in enumerate(one for one in container.demux() if one.size):
            about = bytes([0x80, 0, 192 // 8, 96 // 8, 0x81, 0, 2, 10])
            size, date = packet.size + 40, 0x6842C000 + n // 10
            kind = 0xFD if packet.is_keyframe else 0xFC
            file.write(struct.pack("<4sB3xIIIHBx", b"DHAV", kind, n, size, date, 100 * n, 8))
            file.write(about + bytes(packet) + struct.pack("<4sI", b"dhav", size))
    assert_is_the_scene(watch, "a.dav")


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("mpegts", "-c copy", "-c copy"),
        ("mpegts", "-c copy -output_ts_offset 500", f"-s 384x192 {H264}"),
        ("mpegts", "-c copy", "-c copy -mpegts_start_pid 300"),
        ("mpeg", "-q:v 2 -r 25", "-q:v 2 -r 25"),
        ("h264", "-c copy", "-c copy"),
    ],
)
def test_time_goes_on_through_joined_recordings(kind, first, second, watch):
    parts = [ffmpeg(f"-i scene.mp4 {how} -f {kind} -") for how in (first, second)]
    Path("joined").write_bytes(b"".join(parts))
    assert_states(watch("joined"), [*STATES, (8, "sneaker"), (10, "dress")])
    times = [frame.seconds for frame in spaced_frames(Path("joined"), most=4)]
    assert times == pytest.approx([0, 3, 6, 9], abs=0.25)


def test_a_gap_in_a_recording_is_kept(watch):
    parts = [ffmpeg(f"-i scene.mp4 -c copy -output_ts_offset {t} -f mpegts -") for t in (10, 110)]
    Path("gap.ts").write_bytes(b"".join(parts))
    assert_states(watch("gap.ts"), [*STATES, (102, "sneaker"), (104, "dress")])


@pytest.mark.parametrize(
    ("codec", "name"), [(H264, "b.mp4"), (H264, "b.mkv"), (HEVC, "b.ts"), ("-q:v 2", "b.avi")]
)
def test_a_recording_may_start_between_two_key_frames(codec, name, watch):
    codec = codec.replace("keyint=15", "keyint=5")
    ffmpeg(f"-i scene.mp4 {codec} -g 5 whole-{name}")
    ffmpeg(f"-i whole-{name} -ss 0.15 -c copy -copyinkf {name}")
    assert_states(watch(name), [(0, "dress"), (1.5, "sneaker"), (3.5, "dress")])


def test_a_video_opens_even_if_its_title_is_not_utf_8(tmp_path):
    path = write_video(
        tmp_path / "a.mkv", [scene("coat")] * 20, prepare=lambda s: s.metadata.update(title="cafe")
    )
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert [frame.seconds for frame in spaced_frames(path)] == [0, 1]


def test_colours_that_cannot_be_converted_are_named(watch):
    ffmpeg("-i scene.mp4 -c copy -bsf:v h264_metadata=matrix_coefficients=8 ycgco.mp4")
    with pytest.raises(InputError, match=r"colours of ycgco\.mp4 .* YCgCo"):
        list(watch("ycgco.mp4"))


@pytest.mark.parametrize("name", ["huge.mp4", "huge.mkv", "huge.ts", "huge.h264", "huge.flv"])
def test_a_frame_has_the_pixel_limit_of_an_image(name, watch, monkeypatch):
    ffmpeg(f"-i scene.mp4 -c copy {name}")
    monkeypatch.setattr("onesdaug.limits.PIXELS", 10_000)
    with pytest.raises(InputError, match="10,000 pixels"), VideoSource(name).opened() as video:
        next(video.frames())
