"""Reels put together from known shots, and videos whose frames show their own time."""

from fractions import Fraction

import av
import cv2
import numpy as np

FPS = 25


def shot(seed, seconds, size=(180, 320), speed=1.0, gain=1.0):
    """A pan over a texture with a palette of its own, at `speed` pixels a frame."""
    random, (height, width) = np.random.default_rng(seed), size
    count = round(seconds * FPS)
    wide = width + int(speed * count) + 1
    layers = (
        cv2.resize(random.normal(size=(height // cell + 2, wide // cell + 2, 3)), (wide, height)) for cell in (60, 12)
    )
    scene = random.uniform(70, 180, 3) + sum(weight * layer for weight, layer in zip((35, 20), layers))
    scene = (gain * scene.clip(20, 255)).astype(np.uint8)
    return [scene[:, int(speed * index) :][:, :width] for index in range(count)]


def barred(frames, top, bottom, left, right):
    return [np.pad(frame, ((top, bottom), (left, right), (0, 0))) for frame in frames]


def blend(first, second):
    shares = np.linspace(0, 1, len(first) + 2)[1:-1]
    return [((1 - s) * a + s * b).astype(np.uint8) for s, a, b in zip(shares, first, second)]


def write(path, frames, times=None, codec="libx264", options=None):
    """At FPS, or at these times, which are kept to the millisecond."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = options or {"crf": "20", "preset": "veryfast"}
    if codec == "libx264":  # with AVX-512, it would otherwise write different files from the same small frames
        options = {"x264-params": "cpu-independent=1", **options}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, FPS, options)
        for index, pixels in enumerate(frames):
            if index == 0:
                stream.height, stream.width = pixels.shape[:2]
                if times is not None:
                    stream.codec_context.time_base = Fraction(1, 1000)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            if times is not None:
                frame.pts, frame.time_base = round(1000 * times[index]), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def time_coded(path, times, size=(32, 48), **options):
    """Each frame shows its time since the first, in hundredths of a second, as 16 black or white stripes."""

    def frame(time):
        bits = (round(100 * (time - times[0])) >> np.arange(16)) & 1
        return np.broadcast_to((255 * bits).astype(np.uint8).repeat(size[1] // 16)[None, :, None], (*size, 3))

    return write(path, map(frame, times), times, **options)


def shown_times(frames):
    """From frames (frames, channels, height, width), in any scale."""
    stripes = frames.float().mean(dim=(1, 2)).unflatten(1, (16, -1)).mean(dim=2) > 128
    return (stripes.numpy() @ 2 ** np.arange(16) / 100).tolist()
