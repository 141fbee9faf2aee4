"""Files that a plain decoder reads wrongly: interlaced, HDR, wide in gamut, cropped, joined or with alpha."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageCms, PngImagePlugin
from reels import shot, shown_times, time_coded, write
from test_video import encode, first_frame, flat

from trainer.data.cache import file_digest
from trainer.data.probes import scan_start
from trainer.errors import UserError
from trainer.files.decoding import glance
from trainer.files.video import read_frames, read_timeline, scan_video, timed_frames

RED, RED_IN_P3 = (220, 40, 40), (201, 62, 55)
P3_COLORANTS = {b"rXYZ": (0.5151, 0.2412, -0.0011), b"gXYZ": (0.292, 0.6922, 0.0419), b"bXYZ": (0.1571, 0.0666, 0.7841)}
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def all_frames(path):
    scan = scan_video(path)
    return read_frames(path, range(len(scan.times)), (scan.height, scan.width)).permute(0, 2, 3, 1).numpy().astype(int)


def is_encoded_again(path):
    cache = path.parent / "cache"
    return scan_start(path, cache, 9)[1] != file_digest(cache, path)


def tagged(**tags):
    return lambda stream: [setattr(stream.codec_context, name, value) for name, value in tags.items()]


def p3_profile():
    profile = bytearray(SRGB)
    for tag, xyz in P3_COLORANTS.items():
        place = struct.unpack_from(">I", profile, profile.index(tag, 132) + 4)[0]
        struct.pack_into(">3i", profile, place + 8, *(round(65536 * value) for value in xyz))
    return bytes(profile)


@pytest.mark.parametrize(("name", "codec", "order"), [("a.mpg", "mpeg2video", "bff"), ("a.mp4", "libx264", "tff")])
def test_interlaced_video_is_not_combed(name, codec, order, tmp_path):
    """A bar moves four pixels in each field, and each frame must show it where its first field has it."""
    fields = np.full((24, 32, 128, 3), 20, np.uint8)
    for index, field in enumerate(fields):
        field[:, 4 * index : 4 * index + 24] = 220
    woven, later = fields[::2].copy(), slice(order == "tff", None, 2)
    woven[:, later] = fields[1::2, later]
    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream(codec, 25, {"flags": "+ilme+ildct", "qmax": "2", "g": "4"})
        stream.height, stream.width = 32, 128
        graph = av.filter.Graph()
        source = graph.add_buffer(width=128, height=32, format="yuv420p", time_base=Fraction(1, 25))
        graph.link_nodes(source, graph.add("setfield", order), graph.add("buffersink")).configure()
        for index, pixels in enumerate(woven):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p", dst_color_range=1)
            frame.pts = index
            graph.push(frame)
            container.mux(stream.encode(graph.pull()))
        container.mux(stream.encode())
    assert np.abs(all_frames(tmp_path / name) - fields[::2]).mean(axis=(1, 2, 3)).max() < 2  # combed, it is 6
    sought = read_frames(tmp_path / name, [8], (32, 128), stamps=read_timeline(tmp_path / name).stamps([8]))
    assert np.abs(sought[0].permute(1, 2, 0).numpy().astype(int) - fields[16]).mean() < 2
    assert is_encoded_again(tmp_path / name)


@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_is_tone_mapped(transfer, tmp_path):
    """A red and a dark grey go to BT.2020 and to PQ or HLG by the standards' formulas, with white at 203 nits."""
    to_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
    nits = 203 * (np.array([RED, (40, 40, 40)]) / 255) ** 2.4 @ to_2020.T
    if transfer == 16:
        power = (nits / 10000) ** 0.1593
        coded = ((0.8359 + 18.8516 * power) / (1 + 18.6875 * power)) ** 78.8438
    else:
        scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000)[:, None] ** (-1 / 6)
        coded = np.where(scene < 1 / 12, (3 * scene) ** 0.5, 0.1788 * np.log(abs(12 * scene - 0.2847)) + 0.5599)
    picture = np.concatenate([flat(np.round(255 * colour)) for colour in coded])
    setup = tagged(colorspace=9, color_primaries=9, color_trc=transfer)
    path = encode(tmp_path / "a.mp4", [picture], None, "libx264", "yuv420p10le", setup, {"dst_colorspace": "BT2020"})
    red, grey = first_frame(path)[[8, 56], 8]
    assert red[0] > 140 and red[1:].max() < 0.3 * red[0]  # unmapped, green is about half of red
    assert np.abs(grey - 40).max() < 15 and np.ptp(grey) <= 2
    assert is_encoded_again(path)


def test_pq_that_states_no_peak_is_as_bright_as_hlg(tmp_path):
    whites = []
    for transfer, code in ((16, 0.58), (18, 0.75)):  # 203 nits, by ITU-R BT.2408
        setup = tagged(colorspace=9, color_primaries=9, color_trc=transfer)
        picture, convert = flat([round(255 * code)] * 3), {"dst_colorspace": "BT2020"}
        path = encode(tmp_path / f"{transfer}.mp4", [picture], None, "libx264", "yuv420p10le", setup, convert)
        whites.append(first_frame(path).mean())
    assert whites[0] == pytest.approx(whites[1], abs=3)


def test_a_video_in_display_p3(tmp_path):
    setup = tagged(colorspace=1, color_primaries=12, color_trc=13)
    path = encode(tmp_path / "a.mp4", [flat(RED_IN_P3)], setup=setup, convert={"dst_colorspace": "ITU709"})
    assert np.abs(first_frame(path) - RED).max() <= 6


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.heic", "a.avif", "cicp.png", "nclx.heic"])
def test_a_photo_in_display_p3(name, tmp_path):
    pytest.importorskip("pillow_heif").register_heif_opener()
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([12, 13, 0, 1]))
    options = {
        "cicp.png": {"pnginfo": chunks},
        "nclx.heic": {"color_primaries": 12, "transfer_characteristics": 13, "save_nclx_profile": True},
    }.get(name, {"icc_profile": p3_profile()})
    Image.fromarray(flat(RED_IN_P3)).save(tmp_path / name, quality=98, **options)
    assert np.abs(first_frame(tmp_path / name) - RED).max() <= 6
    assert is_encoded_again(tmp_path / name)


@pytest.mark.parametrize("profile", [None, SRGB, b"damaged" * 30])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_photo_that_needs_no_conversion_keeps_its_pixels_and_its_key(mode, profile, tmp_path):
    picture = Image.fromarray(shot(0, 0.04)[0]).convert(mode)
    picture.save(tmp_path / "a.png", icc_profile=profile)
    assert np.array_equal(first_frame(tmp_path / "a.png"), picture.convert("RGB"))
    assert not is_encoded_again(tmp_path / "a.png")


def test_an_ordinary_video_keeps_its_key(tmp_path):
    def setup(stream):
        stream.set_display_rotation(90)
        tagged(sample_aspect_ratio=2, color_primaries=6, color_trc=6)(stream)

    assert not is_encoded_again(encode(tmp_path / "a.mp4", [flat(RED)] * 3, setup=setup))


@pytest.mark.parametrize("name", ["a.webm", "a.mkv"])
def test_webm_with_alpha_is_laid_over_black(name, tmp_path):
    picture = flat([*RED, 255])
    picture[:, 24:, 3] = 0
    path = encode(tmp_path / name, [picture] * 9, codec="libvpx-vp9", pixels="yuva420p")
    sought = read_frames(path, [6], (32, 48), stamps=read_timeline(path).stamps([6]))[0].permute(1, 2, 0).numpy()
    looked_at = glance(next(timed_frames(path))[0], (32, 48), "rgb24", VideoReformatter())
    for frame in (first_frame(path), sought.astype(int), looked_at.astype(int)):
        assert np.abs(frame[:, :20] - RED).max() < 8 and frame[:, 28:].max() < 4
    assert is_encoded_again(path)


@pytest.mark.parametrize("second_start", [0, 0.01, 0.9, 500])
def test_joined_streams_play_one_after_the_other(second_start, tmp_path):
    times = [index / 25 for index in range(50)]
    frames = read_frames(time_coded(tmp_path / "whole.mp4", times), range(50), (32, 48)).permute(0, 2, 3, 1).numpy()
    parts = [
        write(tmp_path / "part.ts", half, [1 + start + time for time in times]).read_bytes()
        for half, start in ((frames[:25], 0), (frames[25:], second_start))
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    timeline = read_timeline(tmp_path / "a.ts")
    assert timeline.times == pytest.approx(times, abs=0.002)
    assert shown_times(read_frames(tmp_path / "a.ts", [5, 40], (32, 48), stamps=timeline.stamps([5, 40]))) == [0.2, 1.6]


@pytest.mark.parametrize(("height", "width", "aspect"), [(128, 72, 1), (36, 64, 1), (72, 64, 2), (72, 128, 0.75)])
def test_a_frame_of_another_shape_is_never_stretched(height, width, aspect, tmp_path):
    def part(height, width, aspect):
        picture, half = flat([0, 0, 0], height, width), round(12 / aspect)
        picture[height // 2 - 12 : height // 2 + 12, width // 2 - half : width // 2 + half] = 255
        setup = tagged(sample_aspect_ratio=Fraction(aspect))
        return encode(tmp_path / "part.ts", [picture] * 20, setup=setup).read_bytes()

    (tmp_path / "a.ts").write_bytes(part(72, 128, 1) + part(height, width, aspect))
    frames = all_frames(tmp_path / "a.ts")
    *_, (last, _) = timed_frames(tmp_path / "a.ts")
    for frame in (frames[0], frames[-1], glance(last, (72, 128), "rgb24", VideoReformatter())):
        square = frame[..., 0] > 128
        assert square.any(axis=0).sum() == pytest.approx(square.any(axis=1).sum(), abs=1)
    assert is_encoded_again(tmp_path / "a.ts") == (width * aspect / height != 16 / 9)


def test_the_crop_that_a_container_states(tmp_path):
    """PyAV cannot write one, so a clean aperture box is put into a QuickTime file."""
    picture = flat([0, 255, 0], 48, 64)
    picture[8:40, 12:60] = RED
    path = encode(tmp_path / "a.mov", [picture] * 3, pixels="yuv444p")
    content, clap = bytearray(path.read_bytes()), struct.pack(">I4s8i", 40, b"clap", 48, 1, 32, 1, 4, 1, 0, 1)
    moov = content.rindex(b"moov")
    for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        place = content.index(box, moov) - 4
        size = struct.unpack_from(">I", content, place)[0]
        struct.pack_into(">I", content, place, size + len(clap))
    end = content.index(b"avcC", moov) - 4
    path.write_bytes(content[:end] + clap + content[end:])
    assert first_frame(path).shape == (32, 48, 3) and np.abs(first_frame(path) - RED).max() < 12
    assert is_encoded_again(path)


@pytest.mark.parametrize(("code", "name"), [(8, "YCgCo"), (14, "ICtCp"), (10, "BT.2020 CL")])
def test_a_colour_space_that_cannot_be_converted_is_named(code, name, tmp_path):
    with pytest.raises(UserError, match=f"colour space {name}"):
        scan_video(encode(tmp_path / "a.mp4", [flat(RED)], setup=tagged(colorspace=code)))
