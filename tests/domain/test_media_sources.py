"""`Media.of` with PIL images, matplotlib figures and file objects."""

import io
import os
import tempfile

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from reactive_chat import ConfigurationError, Media


def decode_image(media):
    return Image.open(io.BytesIO(media.data))


@pytest.mark.parametrize("mime_type", [None, "image/jpeg"])
@pytest.mark.parametrize("mode", Image.MODES)
def test_an_image_of_any_mode_is_encoded_deterministically(mode, mime_type):
    media = Media.of(Image.new(mode, (3, 2)), mime_type)
    assert media == Media.of(Image.new(mode, (3, 2)), mime_type)
    assert media.mime_type == (mime_type or "image/png") and decode_image(media).size == (3, 2)


@pytest.mark.parametrize(
    "pixels",
    [
        np.array([0, 13107, 65535], "uint16"),
        np.array([0, 13107, 65535], ">u2"),
        np.array([0, 51, 255], "int32"),
        np.array([-100, 0, 400], "int32"),
        np.array([0, 0.2, 1], "float32"),
        np.array([np.nan, 0.2, 1], "float32"),
    ],
)
def test_deep_pixels_are_scaled_instead_of_clipped(pixels):
    assert np.array(decode_image(Media.of(Image.fromarray(pixels[None])))).tolist() == [[0, 51, 255]]


def test_transparency_is_kept():
    image = Image.new("RGBA", (1, 1), (1, 2, 3, 4))
    assert decode_image(Media.of(image)).getpixel((0, 0)) == (1, 2, 3, 4)


def test_a_photo_stays_a_jpeg_and_is_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (3, 2)).save(buffer := io.BytesIO(), "JPEG", exif=exif)
    media = Media.of(Image.open(buffer))
    assert media.mime_type == "image/jpeg" and decode_image(media).size == (2, 3)


@pytest.mark.parametrize("layout", [None, "constrained"])
def test_equal_figures_give_equal_media(layout):
    def create_figure():
        figure = Figure((2, 2), layout=layout)
        figure.subplots().plot([1, 2])
        return figure

    figure = create_figure()
    assert Media.of(figure) == Media.of(figure) == Media.of(create_figure())
    assert Media.of(figure).mime_type == "image/png"


def test_a_file_is_read_whole_and_keeps_its_position(tmp_path):
    (path := tmp_path / "notes.txt").write_text("Notes")
    with path.open("rb") as file:
        file.read(2)
        assert Media.of(file) == Media.of(file) == Media.of(path) and file.read() == b"tes"


def test_a_pipe_is_read_once():
    reader, writer = os.pipe()
    os.write(writer, b"%PDF-1")
    os.close(writer)
    with open(reader, "rb") as file:
        assert Media.of(file) == Media("application/pdf", b"%PDF-1")


def test_invalid_sources_are_rejected():
    (closed := io.BytesIO()).close()
    with tempfile.NamedTemporaryFile("w+") as text_file:
        sources = [(io.StringIO("a"), "'rb'"), (text_file, "'rb'"), (closed, "closed"), (5, "got int")]
        for source, message in (*sources, (io.BytesIO(b"a"), "Pass mime_type")):
            with pytest.raises(ConfigurationError, match=message):
                Media.of(source)
