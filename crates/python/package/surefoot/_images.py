"""Images as callers have them: paths, the content of files, data URLs and Pillow's own."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeAlias

from . import _native
from .errors import InputError


class PillowImage(Protocol):
    """`PIL.Image.Image`, named so that type checking needs no Pillow."""

    def getbands(self) -> tuple[str, ...]: ...


ImageSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | PillowImage
"""A path, a data URL, the content of a PNG, JPEG, WebP or GIF file, or an image of Pillow's."""

Images: TypeAlias = ImageSource | Iterable[ImageSource] | None

_FORMS = "Give a path, a data URL, the bytes of a file, or an image of Pillow's."


def _is_pillows(source: object) -> bool:
    """Whoever has such an image has imported Pillow."""
    return isinstance(source, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _from_pillow(image: Any) -> _native.Image:
    """As its file would be read: upright, in 8 bits, and over white."""
    from PIL import Image, ImageOps

    if image.mode in ("I", "F"):
        why = f"its mode is {image.mode}, which does not say what value is white"
        raise InputError("cannot read an image", why, "Scale it to 0-255, and convert it to L or RGB.")
    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):
            image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
        if {"A", "a"} & set(image.getbands()) and image.mode != "LAB" or "transparency" in image.info:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        pixels = image.convert("RGB").tobytes()
    except (OSError, ValueError) as error:
        raise InputError(
            "cannot read an image", f"Pillow says: {error}", "Open it again, or save it again."
        ) from error
    return _native.Image.from_rgb(image.width, image.height, pixels)


def _read(source: object) -> _native.Image:
    if isinstance(source, _native.Image):
        return source
    if isinstance(source, str) and source[:8].lower().startswith(("data:", "http://", "https://")):
        return _native.Image.from_data_url(source)
    if isinstance(source, str | os.PathLike):
        return _native.Image.open(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return _native.Image.from_bytes(bytes(source))
    if _is_pillows(source):
        return _from_pillow(source)
    raise InputError("cannot read an image", f"it is {type(source).__name__}", _FORMS)


def parts_for(images: Images) -> list[dict[str, Any]]:
    """The parts of a message that show one image, or many."""
    if images is None:
        return []
    is_one = isinstance(images, str | bytes | bytearray | memoryview) or hasattr(
        images, "__array_interface__"
    )
    listed = images if isinstance(images, Iterable) and not is_one else [images]
    return [{"type": "image", "image": _read(image)} for image in listed]


def set_apart(content: object) -> tuple[object, list[_native.Image]]:
    """A content as JSON can hold it, and the images for which its parts of the type `image` stand."""
    if not isinstance(content, list | tuple):
        return content, []
    parts, images = list(content), []
    for index, part in enumerate(parts):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "image":
            source = next((part[key] for key in ("image", "path", "url") if part.get(key) is not None), None)
        elif kind == "image_url":
            source = part.get("image_url")
            source = source.get("url") if isinstance(source, Mapping) else source
            # The library reads text here as the server does, so that a stranger's message opens no file.
            if source is None or isinstance(source, str):
                continue
        else:
            continue
        images.append(_read(source))
        parts[index] = {"type": "image"}
    return parts, images
