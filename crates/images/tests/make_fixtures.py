"""Writes tiny images in the forms that people have, with the pixels that Pillow and torchvision make of them.

python crates/images/tests/make_fixtures.py
"""

import base64
import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torchvision.transforms.v2 import functional

FOLDER = Path(__file__).parent / "fixtures"
WIDTH, HEIGHT = 21, 13

y, x = np.mgrid[:HEIGHT, :WIDTH]
SMOOTH = np.stack([x * 11 + 10, y * 17 + 20, 240 - x * 4 - y * 6], -1).astype(np.uint8)
PICTURE = Image.fromarray(SMOOTH)
CLEAR = Image.fromarray(np.dstack([SMOOTH, np.clip(x * 16 - 32, 0, 255).astype(np.uint8)]))


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(header, rows):
    """For the forms that Pillow reads and cannot write."""
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    head = chunk(b"IHDR", struct.pack(">IIBBxxB", WIDTH, HEIGHT, *header))
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def interlaced():
    passes = [
        (0, 8, 0, 8),
        (0, 8, 4, 8),
        (4, 8, 0, 4),
        (0, 4, 2, 4),
        (2, 4, 0, 2),
        (0, 2, 1, 2),
        (1, 2, 0, 1),
    ]
    return png(
        (8, 2, 1), [row for top, down, left, across in passes for row in SMOOTH[top::down, left::across]]
    )


def webp_with_heading():
    """Its EXIF chunk starts as a JPEG's segment does. Pillow strips one such heading as it writes."""
    return saved(PICTURE, "WEBP", lossless=True, exif=b"Exif\0\0" + exif(6))


def ycck():
    """The same numbers as a CMYK file, with Adobe's mark that they are YCCK."""
    file = bytearray(
        saved(Image.fromarray(np.dstack([SMOOTH // 2 + 64, SMOOTH[..., 0] // 3]), "CMYK"), "JPEG")
    )
    file[file.index(b"Adobe") + 11] = 2
    return bytes(file)


def files():
    plain, jpeg = saved(PICTURE, "PNG"), saved(PICTURE, "JPEG", quality=90)
    frames = {"save_all": True, "append_images": [ImageOps.invert(PICTURE)]}
    inks = Image.fromarray(np.dstack([SMOOTH, SMOOTH[..., 0] // 2]), "CMYK")
    deep = np.asarray(CLEAR).astype(">u2") * 257
    tables = jpeg.index(b"\xff\xdb")
    return {
        "rgb.png": plain,
        "interlaced.png": interlaced(),
        "alpha.png": saved(CLEAR, "PNG"),
        "grey.png": saved(PICTURE.convert("L"), "PNG"),
        "grey_alpha.png": saved(CLEAR.convert("LA"), "PNG"),
        "one_bit.png": saved(PICTURE.convert("1"), "PNG"),
        "palette.png": saved(PICTURE.quantize(16), "PNG", bits=4),
        "palette_alpha.png": saved(CLEAR.quantize(32), "PNG"),
        "colour_key.png": saved(PICTURE, "PNG", transparency=PICTURE.getpixel((2, 3))),
        "grey_16.png": saved(Image.fromarray((x * 3000 + y * 300).astype(np.uint16)), "PNG"),
        "rgb_16.png": png((16, 2, 0), deep.astype(">u2")[..., :3]),
        "alpha_16.png": png((16, 6, 0), deep.astype(">u2")),
        "animated.png": saved(PICTURE, "PNG", **frames),
        **{f"turned_{way}.png": saved(PICTURE, "PNG", exif=exif(way)) for way in range(2, 9)},
        "turned_late.png": plain[:-12] + chunk(b"eXIf", exif(8)[6:]) + plain[-12:],
        "rgb.jpg": jpeg,
        "full_chroma.jpg": saved(PICTURE, "JPEG", subsampling=0),
        "half_chroma.jpg": saved(PICTURE, "JPEG", subsampling=1),
        "kept_rgb.jpg": saved(PICTURE, "JPEG", keep_rgb=True),
        "progressive.jpg": saved(PICTURE, "JPEG", progressive=True),
        "restarts.jpg": saved(PICTURE, "JPEG", subsampling=0, restart_marker_blocks=2),
        "grey.jpg": saved(PICTURE.convert("L"), "JPEG"),
        "cmyk.jpg": saved(inks, "JPEG"),
        "cmyk_progressive.jpg": saved(inks, "JPEG", progressive=True),
        "ycck.jpg": ycck(),
        "turned.jpg": saved(PICTURE, "JPEG", exif=exif(6)),
        "stray_bytes.jpg": jpeg[:tables] + bytes(7) + jpeg[tables:],
        "motion_photo.jpg": jpeg + b"\0\0\0\x18ftypmp42" + bytes(range(256)),
        "two_views.jpg": saved(PICTURE, "MPO", **frames),
        "lossy.webp": saved(PICTURE, "WEBP"),
        "lossless.webp": saved(PICTURE, "WEBP", lossless=True),
        "alpha.webp": saved(CLEAR, "WEBP", lossless=True),
        "lossy_alpha.webp": saved(CLEAR, "WEBP"),
        "animated.webp": saved(PICTURE, "WEBP", lossless=True, **frames),
        "turned.webp": saved(PICTURE, "WEBP", lossless=True, exif=exif(8)),
        "turned_heading.webp": webp_with_heading(),
        "palette.gif": saved(PICTURE.quantize(32), "GIF"),
        "clear.gif": saved(PICTURE.quantize(32), "GIF", transparency=3),
        "animated.gif": saved(PICTURE.quantize(32), "GIF", **frames),
    }


def seen(file):
    """Upright and over white. Pillow would clip 16 bits of grey to 255."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode == "I;16":
        image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def encoded(pixels):
    return base64.b64encode(np.ascontiguousarray(pixels).tobytes()).decode()


def write(name, rows):
    (FOLDER / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def decoded():
    for name, file in files().items():
        (FOLDER / name).write_bytes(file)
        image = seen(file)
        yield {"file": name, "size": image.size, "rgb": encoded(image)}


def resized():
    """Noise in black and white makes the filters overshoot, which shows the order of the passes."""
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 2, (23, 37, 3), np.uint8) * 255)
    noise.save(FOLDER / "noise.png")
    for name in ["BILINEAR", "BICUBIC", "LANCZOS"]:
        for size in [(16, 9), (41, 5), (7, 29), (37, 4), (1, 1)]:
            way = Image.Resampling[name]
            tensor = functional.resize(functional.pil_to_tensor(noise), size[::-1], way, antialias=True)
            yield {"filter": name, "size": size, "rgb": encoded(tensor.permute(1, 2, 0).numpy())}


write("decoded.jsonl", decoded())
write("resized.jsonl", resized())
