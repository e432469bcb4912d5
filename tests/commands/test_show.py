"""`python -m structdrop show`."""

import numpy as np
import pytest
import torch
from PIL import Image

from structdrop.__main__ import main
from structdrop._commands import pictures


def photo():
    """Bright on the left, and dim on the right."""
    levels = np.full((128, 256), 20, np.uint8)
    levels[:, :128] = 255
    return Image.fromarray(levels)


def test_each_panel_shows_its_method(tmp_path):
    photo().save(tmp_path / "in.png")
    assert main(["show", str(tmp_path / "in.png"), "-o", str(tmp_path / "out.png"), "--block-size", "4"]) == 0
    sheet = np.array(Image.open(tmp_path / "out.png"))
    original, *dropped = (sheet[8:136, 8 + 264 * i :][:, :256] == 0 for i in range(5))
    assert not original.any()
    assert [each.mean() for each in dropped] == pytest.approx([0.15] * 4, abs=0.03)
    assert [(each[..., 0] == each[..., 1]).all() for each in dropped] == [False, True, False, False]
    assert [(each[1:] & each[:-1]).sum() > each.sum() / 2 for each in dropped] == [False, True, True, True]
    assert [each[:, :128].sum() > 5 * each[:, 128:].sum() for each in dropped] == [False, False, False, True]


def _turned(image, path):
    (exif := Image.Exif())[0x0112] = 6
    image.rotate(90, expand=True).save(path, "JPEG", exif=exif, quality=100)


def _transparent(image, path):
    pixels = np.array(image.convert("RGBA"))
    pixels[:, :128] = 0
    Image.fromarray(pixels).save(path, "PNG")


SAVERS = {
    "grey": lambda image, path: image.save(path, "PNG"),
    "16-bit": lambda image, path: Image.fromarray(np.array(image, np.uint16) * 257).save(path, "PNG"),
    "palette": lambda image, path: image.convert("P").save(path, "GIF", transparency=255),
    "CMYK": lambda image, path: image.convert("CMYK").save(path, "JPEG", quality=100),
    "turned": _turned,
    "transparent": _transparent,
}


@pytest.mark.parametrize("name", SAVERS)
def test_photos_as_people_save_them(name, tmp_path):
    SAVERS[name](photo(), tmp_path / "in")
    expected = torch.from_numpy(np.array(photo())).expand(3, -1, -1)
    torch.testing.assert_close(pictures.read(tmp_path / "in"), expected, rtol=0, atol=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("none.png -o out.png", "No such file"),
        ("text.png -o out.png", "save it as JPEG or PNG"),
        ("in.png -o out.txt", "use .png"),
        ("in.png -o in.png", "would overwrite the photo"),
        ("in.png -o out.png --p 2", "p=2.0"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    photo().save("in.png")
    (tmp_path / "text.png").write_text("no picture")
    assert main(["show", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.png", "text.png"]
