"""Our frames beside those of the ffmpeg program, for many containers, codecs, scan types, colours and rotations."""

import re
import shutil
import subprocess
from functools import partial

import numpy as np
import pytest
from helpers import ROOT
from reels import time_coded

from trainer.files.video import read_frames, read_timeline, scan_video
from trainer.run.script import Script, extras_of

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")]

TOLERANCE = 2.5  # of 255: the mean difference in the worst frame
SOURCE = "testsrc2=size=320x240:rate=50:duration=1.2,scroll=h=0.02,gblur=sigma=2.5"
PLAIN, TOP, BOTTOM = "framestep=2", "interlace=scan=tff:lowpass=0", "interlace=scan=bff:lowpass=0"
FIELDS, X264 = "-flags +ilme+ildct", "-c:v libx264 -g 8 -crf 10"
X265 = "-c:v libx265 -x265-params log-level=none:keyint=8 -crf 10"
ALPHA = f"{PLAIN},format=rgba,geq=r='r(X,Y)':g='g(X,Y)':b='b(X,Y)':a='255*X/W'"
DEINTERLACE, OVER_BLACK = "bwdif=mode=send_frame", "format=gbrap,premultiply=inplace=1"
GAMUT_MAP = "format=rgba64le,scale=out_primaries=bt709"
TONE_MAP = f"{GAMUT_MAP}:out_transfer=bt709:intent=perceptual"


def colours(matrix, primaries="bt709", transfer="bt709", more=""):
    tagged = "format=rgba64le,setparams=color_primaries=bt709:color_trc=bt709"
    mapped = f"scale=out_primaries={primaries}:out_transfer={transfer},format=rgba64le"
    return f"{PLAIN},{tagged},{mapped},scale=out_color_matrix={matrix}{more}"


HDR10 = "-x265-params log-level=none:master-display=G(8500,39850)B(6550,2300)R(35400,14600)WP(15635,16450)L(10000000,1)"
# Each file's name, with the filters and options that write it, and the filters that a player shows it with.
FILES = {
    "h264.mp4": (PLAIN, f"{X264} -pix_fmt yuv420p", ""),
    "h264.mkv": (PLAIN, f"{X264} -pix_fmt yuv444p", ""),
    "h264.ts": (PLAIN, X264, ""),
    "h264.flv": (PLAIN, X264, ""),
    "h264.avi": (PLAIN, X264, ""),
    "hevc-10.mov": (PLAIN, f"{X265} -pix_fmt yuv420p10le", ""),
    "av1.mkv": (PLAIN, "-c:v libsvtav1 -crf 15", ""),
    "vp9.webm": (PLAIN, "-c:v libvpx-vp9 -crf 10 -g 8", ""),
    "mjpeg.avi": (PLAIN, "-c:v mjpeg -q:v 2", ""),
    "mpeg4.3gp": (PLAIN, "-c:v mpeg4 -q:v 2", ""),
    "wmv2.wmv": (PLAIN, "-c:v wmv2 -q:v 2", ""),
    "grey.mkv": (PLAIN, "-c:v ffv1 -pix_fmt gray", ""),
    "wide-pixels.mp4": (f"{PLAIN},setsar=3/2", X264, ""),
    "top-mpeg2.mpg": (TOP, f"-c:v mpeg2video -q:v 2 {FIELDS}", DEINTERLACE),
    "bottom-mpeg2.ts": (BOTTOM, f"-c:v mpeg2video -q:v 2 {FIELDS}", DEINTERLACE),
    "top-h264.mts": (TOP, f"{X264} {FIELDS}", DEINTERLACE),
    "bottom-h264.mp4": (BOTTOM, f"{X264} {FIELDS}", DEINTERLACE),
    "top-prores.mov": (TOP, f"-c:v prores_ks {FIELDS}", DEINTERLACE),
    "bottom-dv.avi": (f"scale=720:576,{BOTTOM},setsar=16/15", "-c:v dvvideo -pix_fmt yuv420p", DEINTERLACE),
    "top-ffv1.mkv": (TOP, "-c:v ffv1", DEINTERLACE),
    "top-raw.y4m": (TOP, "", DEINTERLACE),
    "top-v210.mov": (TOP, "-c:v v210", DEINTERLACE),
    "bt601.mp4": (colours("bt601"), f"{X264} -pix_fmt yuv420p", ""),
    "bt709-full.mp4": (colours("bt709", more=":out_range=pc"), f"{X264} -pix_fmt yuv420p -color_range pc", ""),
    "p3.mov": (colours("bt709", "smpte432"), f"{X265} -pix_fmt yuv420p", GAMUT_MAP),
    "bt2020.mkv": (colours("bt2020", "bt2020"), f"{X265} -pix_fmt yuv420p10le", GAMUT_MAP),
    "pq.mp4": (colours("bt2020", "bt2020", "smpte2084"), f"{X265} {HDR10} -pix_fmt yuv420p10le", TONE_MAP),
    "pq.webm": (colours("bt2020", "bt2020", "smpte2084"), "-c:v libvpx-vp9 -crf 10 -pix_fmt yuv420p10le", TONE_MAP),
    "hlg.mov": (colours("bt2020", "bt2020", "arib-std-b67"), f"{X265} -pix_fmt yuv420p10le", TONE_MAP),
    "alpha-vp9.webm": (ALPHA, "-c:v libvpx-vp9 -crf 10 -g 8 -pix_fmt yuva420p", OVER_BLACK),
    "alpha-vp8.mkv": (ALPHA, "-c:v libvpx -b:v 5M -auto-alt-ref 0 -pix_fmt yuva420p", OVER_BLACK),
    "alpha-prores.mov": (ALPHA, "-c:v prores_ks -profile:v 4444 -pix_fmt yuva444p10le", OVER_BLACK),
}
TURNS = [
    "-display_rotation 90",
    "-display_rotation 180",
    "-display_rotation 270 -display_hflip",
    "-display_rotation 30",
]
CASES = [(name, "") for name in FILES]
CASES += [(name, turn) for name in ("wide-pixels.mp4", "bottom-h264.mp4") for turn in TURNS]
CASES += [("hlg.mov", TURNS[0]), ("h264.mkv", TURNS[0])]


def ffmpeg(*words):
    return subprocess.run(
        ["ffmpeg", "-v", "error", *map(str, words)], check=True, capture_output=True, timeout=300
    ).stdout


@pytest.mark.parametrize(("name", "turn"), CASES)
def test_frames_agree_with_ffmpeg(name, turn, tmp_path):
    if b"out_primaries" not in ffmpeg("-h", "filter=scale"):
        pytest.skip("needs a newer ffmpeg program, whose scale filter converts primaries")
    (written_with, options, shown_with), path = FILES[name], tmp_path / name
    ffmpeg("-f", "lavfi", "-i", SOURCE, "-vf", written_with, "-r", 25, *options.split(), path)
    decoder = {"alpha-vp9.webm": ["-c:v", "libvpx-vp9"], "alpha-vp8.mkv": ["-c:v", "libvpx"]}.get(name, [])
    reference = path
    if name == "pq.webm":  # it states no peak, which we take for 1,000 nits: so it should look like one that says so
        reference = tmp_path / "pq.mp4"
        ffmpeg("-f", "lavfi", "-i", SOURCE, "-vf", written_with, "-r", 25, *FILES["pq.mp4"][1].split(), reference)
    if turn:
        if shown_with == DEINTERLACE:  # the program would turn it first, and then take its columns for fields
            reference, shown_with = tmp_path / "whole.mov", ""
            ffmpeg("-i", path, "-vf", DEINTERLACE, *X264.split(), "-crf", 0, reference)
        for source in {path, reference}:
            ffmpeg(*turn.split(), "-i", source, "-c", "copy", source.with_stem("turned"))
        path, reference = path.with_stem("turned"), reference.with_stem("turned")

    square = (
        "scale=w='if(gte(sar,1),iw*sar,iw)':h='if(gte(sar,1),ih,ih/sar)':flags=bicubic+accurate_rnd+full_chroma_int"
    )
    filters = ",".join(filter(None, [shown_with, "format=rgb24" * shown_with.startswith(GAMUT_MAP), square]))
    as_pictures = "-fps_mode passthrough -f image2pipe -c:v ppm -pix_fmt rgb24 -"
    raw = ffmpeg(*decoder, "-i", reference, "-vf", filters, *as_pictures.split())
    scan = scan_video(path)
    header = f"P6\n{scan.width} {scan.height}\n255\n".encode()
    assert raw.startswith(header)
    theirs = np.frombuffer(raw, np.uint8).reshape(len(scan.times), -1)[:, len(header) :].astype(int)

    later = list(range(13, 20))
    for indices, stamps in ((list(range(1, len(theirs) - 1)), None), (later, read_timeline(path).stamps(later))):
        ours = read_frames(path, indices, (scan.height, scan.width), stamps=stamps).permute(0, 2, 3, 1).flatten(1)
        worst = np.abs(ours.numpy() - theirs[indices]).mean(axis=1).max()
        print(f"{name} {turn}: {worst:.2f}")
        assert worst < TOLERANCE


def test_the_manuals_command_makes_edge_videos_that_pair_frame_for_frame(examined, tmp_path):
    times = [index / 30 + 0.01 * (index % 3) for index in range(40)]
    time_coded(tmp_path / "clips/a b.mp4", times)
    command = re.search(r"```bash\n(mkdir -p clips/edges.*?)```", (ROOT / "docs/data.md").read_text(), re.S)[1]
    subprocess.run(["bash", "-ec", command], cwd=tmp_path, check=True, timeout=60)
    (source,) = examined(f"--data_root {tmp_path}/clips --controls edges", partial(extras_of, Script(None, None)))
    assert source.paired_files[0][1].frames == source.frames
    assert len(scan_video(tmp_path / "clips/edges/a b.mp4").times) == 40
