"""Images, documents and audio in a message."""

import base64
import os
import re
from pathlib import Path
from typing import Any, BinaryIO, Protocol, Self
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from msgspec.structs import force_setattr

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.value import Value

# The leading bytes of each format. Providers reject an image whose declared type differs from its content.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "image/avif": rb"(?s)....ftypavi[fs]",
    "image/heic": rb"(?s)....ftyphei[cx]",
    "application/pdf": rb"%PDF-",
}


class _Image(Protocol):
    def getbands(self) -> tuple[str, ...]: ...


class _Figure(Protocol):
    def savefig(self, fname: Any, /) -> None: ...


class Media(Value, frozen=True, tag_field="kind", tag="media"):
    """An image, document or audio clip, as bytes or as a URL that the provider fetches.

    Attributes:
        mime_type: The media type, such as "image/png". The format of an image or PDF in `data` overrides it.
        data: The content. Exactly one of `data` and `url` is set.
        url: The location of the content.
        name: The file name, for providers that accept one.
    """

    mime_type: str
    data: bytes | None = None
    url: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        self._convert_strings()
        if not (isinstance(self.data, bytes) if self.url is None else self.data is None):
            raise ConfigurationError("Media requires exactly one of data (bytes) and url. See Media.of()")
        # Text and video can begin with the bytes of an image.
        if self.data and not self.mime_type.lower().startswith(("text/", "video/")):
            force_setattr(self, "mime_type", _detect_mime_type(self.data) or self.mime_type)

    @classmethod
    def of(
        cls,
        source: str | bytes | os.PathLike[str] | BinaryIO | _Image | _Figure,
        mime_type: str | None = None,
    ) -> Self:
        """Create media from a path, bytes, a URL, a data URL, a binary file, a PIL image or a Figure.

        Args:
            source: The content or its location. A file is read immediately, and from its start if it
                is seekable. A PIL image or a matplotlib Figure is encoded as PNG, but a JPEG stays one.
            mime_type: The media type. The default comes from the bytes of an image or a PDF, or else from
                the file extension.

        Returns:
            Media with `url` set for a remote URL, and `data` set otherwise.

        Raises:
            ConfigurationError: The source is unreadable or invalid, or its media type is unknown.
        """
        if isinstance(source, bytes):
            return cls(mime_type or infer_mime_type("a bytes source", source), source)
        if isinstance(source, str) and is_data_url(source):
            header, separator, payload = source[5:].partition(",")
            if not separator:
                raise ConfigurationError("The data URL has no ',' before its data")
            declared_type, *parameters = [item.strip() for item in header.lower().split(";")]
            try:
                data = decode_base64(payload) if "base64" in parameters else unquote_to_bytes(payload)
            except ValueError as error:
                raise ConfigurationError(f"The data URL is not valid base64: {error}") from None
            return cls(mime_type or declared_type or _detect_mime_type(data) or "text/plain", data)
        if isinstance(source, str) and "://" in source:
            return cls(mime_type or infer_mime_type(urlsplit(source).path), url=source)
        if not isinstance(source, str | os.PathLike):
            from reactive_chat.domain.media_sources import read_object

            data, name = read_object(source, mime_type)
            return cls(mime_type or infer_mime_type(name or "a file object", data), data, name=name)
        path = Path(source).expanduser()
        try:
            data = path.read_bytes()
        except OSError as error:
            raise ConfigurationError(f"Cannot read {path}: {error.strerror}") from None
        return cls(mime_type or infer_mime_type(path.name, data), data, name=path.name)

    @classmethod
    def image_url(cls, url: str) -> Self:
        """Create an image from an untrusted `url`. Unlike `of`, this never reads a local file.

        Raises:
            ConfigurationError: `url` is an invalid data URL.
        """
        return cls.of(url) if is_data_url(url) else cls("image/*", url=url)

    @property
    def base64(self) -> str:
        """`data` encoded as base64, or "" for a URL."""
        return base64.b64encode(self.data or b"").decode()

    @property
    def as_url(self) -> str:
        """`url`, or `data` encoded as a data URL."""
        return self.url or f"data:{self.mime_type};base64,{self.base64}"


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def decode_base64(text: str) -> bytes:
    """Decode standard or URL-safe base64, which may be unpadded, percent-encoded or split into lines.

    Raises:
        ValueError: `text` has any other character. A space within a line may be a corrupted "+".
    """
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        digits = "".join(map(str.strip, unquote(text).splitlines())).rstrip("=")
    digits = digits.replace("-", "+").replace("_", "/")
    return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)


def _detect_mime_type(data: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, data)), None)


def infer_mime_type(name: str, data: bytes = b"") -> str:
    """Return the media type that `data` or the extension of `name` indicates, without reading any file."""
    import mimetypes

    # Providers reject the type that `mimetypes` returns for WAV files.
    override = "audio/wav" if Path(name).suffix.lower() == ".wav" else None
    mime_type = _detect_mime_type(data) or override or mimetypes.guess_type(name)[0]
    if mime_type is None:
        raise ConfigurationError(f"Cannot infer the media type of {name}. Pass mime_type, e.g. 'image/png'")
    return mime_type
