import gzip
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.images import open_images
from oddfleet.zoo.readers.pictures import decode

PIXELS = np.arange(3 * 4 * 5, dtype=np.uint8).reshape(3, 4, 5)


def idx(array, shape=None):
    shape = shape or array.shape
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + array.astype(np.uint8).tobytes()


def write_images(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (6, 4), 50).save(folder / name)


@pytest.mark.parametrize("suffixes", [[""], [".gz"], ["", ".gz"]])
def test_idx_files_are_read_packed_or_not(tmp_path, suffixes):
    for suffix in suffixes:
        pack = gzip.compress if suffix else bytes
        for split, count in (("train", 3), ("t10k", 2)):
            (tmp_path / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(PIXELS[:count])))
            (tmp_path / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(np.array([2, 0, 1][:count]))))
    train, held_out = open_images(str(tmp_path))
    assert (train.labels.tolist(), held_out.labels.tolist()) == ([2, 0, 1], [2, 0])
    assert (train.channels, train.side, train.classes) == (1, 4, ("0", "1", "2"))
    np.testing.assert_array_equal(train.load(2), PIXELS[2])


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (idx(PIXELS, (3, 2**31, 2**31)), 3, "its header promises"),
        (idx(PIXELS)[:-1], 3, "promises 60 bytes.* holds 59"),
        (idx(PIXELS) + b"x", 3, "holds more"),
        (idx(PIXELS)[:9], 3, "ends inside its header"),
        (gzip.compress(idx(PIXELS))[:-12], 3, "damaged gzip"),
        (b"<html>Not found</html>", 3, "does not start as an IDX file"),
        (b"", 3, "does not start as an IDX file"),
        (idx(PIXELS[:0]), 3, "is empty"),
        (idx(PIXELS), 2, "3 images, but .* 2 labels"),
        (idx(PIXELS), None, "Put train-labels-idx1-ubyte beside it"),
    ],
    ids=range(10),
)
def test_bad_idx_files_are_refused(tmp_path, images, labels, message):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(images)
    if labels:
        (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(np.zeros(labels)))
    with pytest.raises(Error, match=message):
        open_images(str(tmp_path))


def test_cifar_planes_become_coloured_pixels(tmp_path):
    planes = np.random.default_rng(0).integers(256, size=(3, 32, 32), dtype=np.uint8)
    for label, name in enumerate(["data_batch_1.bin", "data_batch_2.bin", "test_batch.bin"]):
        (tmp_path / name).write_bytes(bytes([label]) + planes.tobytes())
    train, held_out = open_images(str(tmp_path))
    assert (train.labels.tolist(), held_out.labels.tolist(), train.classes[1]) == ([0, 1], [2], "automobile")
    np.testing.assert_array_equal(train.load(1), planes.transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (bytes(4000), "ends inside record 2"), (b"\x0a" * 3073, "record 1: the label is 10")],
    ids=range(3),
)
def test_bad_cifar_files_are_refused(tmp_path, content, message):
    (tmp_path / "data_batch_1.bin").write_bytes(content)
    with pytest.raises(Error, match=message):
        open_images(str(tmp_path))


def test_a_folder_is_a_class_even_if_it_is_named_train(tmp_path):
    write_images(tmp_path, "train/a.PNG", "bus/a.jpg", "bus/old/b.png", "bus/._a.jpg", "__MACOSX/bus/a.jpg")
    (tmp_path / "bus" / "notes.txt").write_text("two buses")
    pictures, held_out = open_images(str(tmp_path))
    assert (pictures.classes, pictures.labels.tolist(), held_out) == (("bus", "train"), [0, 0, 1], None)
    assert (pictures.channels, pictures.side) == (1, 4)


def test_validation_images_are_held_out_before_test_images(tmp_path):
    write_images(tmp_path, "Train/cat/a.png", "Train/dog/a.png", "val/dog/a.png", "test/unlabelled.png")
    train, held_out = open_images(str(tmp_path))
    assert (train.classes, held_out.classes) == (("cat", "dog"), ("dog",))


def test_an_image_without_a_class_is_refused(tmp_path):
    write_images(tmp_path, "cat/a.png", "loose.png")
    with pytest.raises(Error, match=r"loose\.png has no class"):
        open_images(str(tmp_path))


@pytest.mark.parametrize("side", [None, 10_000, 100_000])
def test_a_truncated_or_enormous_image_is_refused_before_training(tmp_path, side):
    write_images(tmp_path, "cat/a.png", "dog/b.png")
    png = (tmp_path / "dog/b.png").read_bytes()
    if side:
        header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
        png = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    (tmp_path / "dog/b.png").write_bytes(png if side else png[:45])
    with pytest.raises(Error, match=r"b\.png is not a readable image .*" + ("exceeds limit" if side else "truncated")):
        open_images(str(tmp_path))


def test_an_image_decodes_as_a_viewer_shows_it(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (6, 4)).save(tmp_path / "turned.jpg", exif=exif)
    Image.new("RGBA", (2, 2)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save(tmp_path / "deep.png")
    assert decode(tmp_path / "turned.jpg", "").size == (4, 6)
    assert decode(tmp_path / "clear.png", "").getpixel((0, 0)) == (255, 255, 255)
    assert decode(tmp_path / "deep.png", "").getpixel((0, 0)) == 128
