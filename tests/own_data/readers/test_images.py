"""Folders of images: their depths, their formats and their layouts."""

import json
import os
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, features
from tables import labels_of, later, read

from pyro_vcl import InputError
from pyro_vcl.config.run import RunConfig
from pyro_vcl.experiments.monitor import Resources
from pyro_vcl.experiments.setup import load_tasks

SHADES = np.random.default_rng(0).integers(0, 256, (6, 8, 8))
SHADES[:, 0, :2] = 0, 255


def folder_of(arrays, name="images", suffix="tif", classes=("cat", "dog")):
    for number, array in enumerate(arrays):
        path = Path(name, classes[number % len(classes)], f"{number}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(path)
    return Path(name)


DEPTHS = {
    "dim 16 bits": lambda shades: shades.astype(np.uint16),
    "12 bits": lambda shades: (16 * shades).astype(np.uint16),
    "32 bits": lambda shades: (shades * 2**20 - 10**8).astype(np.int32),
    "fractions": lambda shades: (shades / 255).astype(np.float32),
    "kelvin": lambda shades: (280 + shades / 8).astype(np.float32),
}


@pytest.mark.parametrize("depth", DEPTHS)
def test_deep_images_keep_their_contrast_on_the_first_batchs_scale(depth):
    clean = read(folder_of(SHADES.astype(np.uint8), "clean"), None)
    first = read(folder_of(DEPTHS[depth](SHADES)), None)
    np.testing.assert_allclose(first.x[:], clean.x[:], atol=1e-4)
    darker = later(first, folder_of(DEPTHS[depth](SHADES // 4), "darker"))
    np.testing.assert_allclose(darker.x[:], clean.x[:] / 4, atol=0.004)


def test_a_later_batch_of_another_depth_is_refused():
    shallow, deep = folder_of(SHADES.astype(np.uint8)), folder_of(DEPTHS["12 bits"](SHADES), "deep")
    for first, second in ((shallow, deep), (deep, shallow)):
        with pytest.raises(InputError, match="another bit depth"):
            later(read(first, None), second)


def test_dim_colour_of_16_bits_is_not_black():
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    colours = SHADES.reshape(2, 8, 8, 3)
    clean = read(folder_of(colours.astype(np.uint8), "clean", "png"), None)
    for path, image in zip(sorted(Path("clean").glob("*/*")), colours, strict=True):
        rows = b"".join(b"\0" + (2 * row).astype(">u2").tobytes() for row in image)
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
        body = chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
        path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + body)
    np.testing.assert_allclose(read("clean", None).x[:], clean.x[:], atol=1e-4)


def test_a_rotated_photo_with_a_malformed_tag_is_turned_upright():
    upright = np.repeat(np.uint8([[0] * 8 + [255] * 8]), 16, 0)
    folder = folder_of([upright, upright], suffix="jpg")
    # The orientation, and a resolution that is text where a fraction belongs.
    tags = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x11A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(np.rot90(upright)).save(folder / "dog/1.jpg", exif=exif)
    plain, rotated = read(folder, None).x[:]
    np.testing.assert_allclose(rotated, plain, atol=0.02)


@pytest.mark.skipif("avif" not in features.get_supported(), reason="this Pillow has no AVIF")
def test_avif_is_read():
    flat = np.uint8([0, 255])[:, None, None].repeat(8, 1).repeat(8, 2)
    assert read(folder_of(flat, suffix="avif"), None).x[:].mean(1).tolist() == [0, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs names that are not UTF-8")
def test_folders_whose_names_are_not_utf_8_stay_apart():
    names = [os.fsdecode(b"caf\xe8"), os.fsdecode(b"caf\xe9")]
    batch = read(folder_of(SHADES.astype(np.uint8), classes=names), None)
    assert labels_of(batch) == [names[0]] * 3 + [names[1]] * 3


def test_folders_to_train_and_to_test_on_are_no_classes(cli):
    folder_of(SHADES.astype(np.uint8), "pets/train")
    folder_of(np.zeros((2, 8, 8), np.uint8), "pets/test")
    [task] = load_tasks(RunConfig(tasks="pets"), Resources())
    assert (task.name, len(task), task.test[0].abs().sum()) == ("cat/dog", 6, 0)
    results = json.loads(cli("train --tasks pets --epochs 1 --width 2 --json --out run").stdout)
    assert results["tasks"] == ["cat/dog"]
    cli("learn model pets", fails="such as pets/train")
    Path("pets/test/dog").rename("pets/test/fox")
    cli("train --tasks pets", fails="differ in the classes 'dog', 'fox'")


def test_an_image_folder_gives_the_result_of_its_arrays(monkeypatch):
    shades = {
        "dark/a.png": 0,
        "dark/b.bmp": 51,
        "dark/c.png": 102,
        "light/d.png": 204,
        "light/e.png": 255,
    }
    for folder in ("dark", "light", ".hidden"):
        Path("images", folder).mkdir(parents=True)
    Image.new("L", (4, 4), 0).save("images/dark/a.png")
    Image.new("RGB", (9, 7), (51,) * 3).save("images/dark/b.bmp")
    Image.fromarray(np.full((4, 4), 102 * 257, np.uint16)).save("images/dark/c.png")
    Image.new("L", (4, 4), 204).convert("P").save("images/light/d.png")
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save("images/light/e.png")
    Image.new("L", (4, 4)).save("images/.hidden/f.png")
    for junk in ("dark/.DS_Store", "dark/._a.png", "light/Thumbs.db", "light/broken.jpg"):
        Path("images", junk).write_text("junk")
    with pytest.warns(UserWarning, match="Skipped 1 unreadable images: 'light/broken.jpg'"):
        batch = read(Path("images"), None)
    x = np.array(list(shades.values()), np.uint8)[:, None, None].repeat(4, 1).repeat(4, 2)
    np.savez("arrays.npz", x=x, y=[name.split("/")[0] for name in shades])
    np.testing.assert_allclose(batch.x[:], x.reshape(5, -1) / 255)
    arrays = read(Path("arrays.npz"), None)
    assert arrays.x[:].equal(batch.x[:]) and labels_of(arrays) == labels_of(batch)

    Path("images/light/phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(InputError, match=r"phone\.heic is in a format that is not read"):
        read(Path("images"), None)

    monkeypatch.setattr("pyro_vcl.own_data.readers.pictures.MAX_IMAGE_PIXELS", 60)
    with pytest.raises(InputError, match=r"b\.bmp has over 60 pixels"):
        read(Path("images"), None)
