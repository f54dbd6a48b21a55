"""The bytes of a PIL image, a matplotlib Figure or a file object. Equal content gives equal bytes."""

import sys
from importlib import import_module
from io import BytesIO, TextIOBase
from math import isfinite
from pathlib import Path
from typing import Any

from reactive_chat.domain.errors import ConfigurationError

_MAX_DRAW_COUNT = 10
_PNG_MODES = frozenset({"1", "L", "LA", "P", "RGB", "RGBA"})


def read_object(source: Any, mime_type: str | None) -> tuple[bytes, str | None]:
    """Return the content and the file name, if there is one."""
    # An instance can exist only if the caller has imported its library.
    pillow, figures = sys.modules.get("PIL.Image"), sys.modules.get("matplotlib.figure")
    if figures and isinstance(source, figures.Figure):
        return _render_figure(source), None
    try:
        if pillow and isinstance(source, pillow.Image):
            return _encode_image(source, mime_type), None
        if hasattr(source, "read"):
            name = getattr(source, "name", None)
            return _read_file(source), Path(name).name if isinstance(name, str) else None
    except (OSError, ValueError) as error:
        if isinstance(error, ConfigurationError):
            raise
        raise ConfigurationError(f"Cannot read the {type(source).__name__}: {error!r}") from None
    expected = "a path, URL, bytes, binary file object, PIL image or matplotlib Figure"
    raise ConfigurationError(f"source must be {expected}, got {type(source).__name__}")


def _read_file(file: Any) -> bytes:
    """The position is ignored and kept, so a buffer that was just written, or is read twice, is whole."""
    if isinstance(file, TextIOBase) or not isinstance(file.read(0), bytes):
        raise ConfigurationError("source must be a binary file object. Open the file with mode 'rb'")
    if not (hasattr(file, "seekable") and file.seekable()):
        return bytes(file.read())
    position = file.tell()
    file.seek(0)
    data: bytes = file.read()
    file.seek(position)
    return data


def _render_figure(figure: Any) -> bytes:
    """A layout engine moves the axes slightly on each draw, so the figure is drawn until it is stable."""
    previous = b""
    for _ in range(_MAX_DRAW_COUNT if figure.get_layout_engine() else 1):
        buffer = BytesIO()
        # The default metadata has matplotlib's version.
        figure.savefig(buffer, format="png", dpi="figure", bbox_inches="tight", metadata={"Software": None})
        if buffer.getvalue() == previous:
            break
        previous = buffer.getvalue()
    return previous


def _encode_image(source: Any, mime_type: str | None) -> bytes:
    # As a PNG, a photo would be several times larger, and could exceed a provider's limit.
    is_jpeg = mime_type == "image/jpeg" if mime_type else source.format in ("JPEG", "MPO")
    image = import_module("PIL.ImageOps").exif_transpose(source)
    if image.getbands() in (("I",), ("F",)):
        image = _scale_to_8_bits(image.convert("F"))
    if image.mode not in (("L", "RGB") if is_jpeg else _PNG_MODES):
        has_alpha = image.has_transparency_data and not is_jpeg
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA" if has_alpha else "RGB")
    # A generated color profile has a timestamp.
    image.save(buffer := BytesIO(), "JPEG" if is_jpeg else "PNG", quality=95, icc_profile=None)
    return buffer.getvalue()


def _scale_to_8_bits(image: Any) -> Any:
    """Pillow's conversion clips, so a 16-bit image would be white, and one of fractions black."""
    low, high = image.getextrema()
    if not (isfinite(low) and isfinite(high)):
        finite = list(filter(isfinite, image.get_flattened_data()))
        low, high = min(finite, default=0), max(finite, default=0)
    if low >= 0 and high <= 255:
        low, high = 0, 1 if high <= 1 else 255
    low = min(low, 0)
    scale = 255 / (high - low or 1)
    return image.point(lambda value: value * scale + (0.5 - low * scale)).convert("L")
