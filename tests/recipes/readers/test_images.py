import gzip
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from oddfleet.config.errors import Error
from oddfleet.recipes.readers.images import decode, open_images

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


def test_a_folder_with_only_a_packed_test_split_is_refused(tmp_path):
    (tmp_path / "test_batch.bin").write_bytes(bytes(1 + 3 * 32 * 32))
    with pytest.raises(Error, match=r"test_batch\.bin is a test split.*--all-files"):
        open_images(str(tmp_path))
    for chosen, _ in (open_images(str(tmp_path), strict=False), open_images(str(tmp_path / "test_batch.bin"))):
        assert chosen.labels.tolist() == [0]


def test_cifar_planes_become_coloured_pixels(tmp_path):
    planes = np.random.default_rng(0).integers(256, size=(3, 32, 32), dtype=np.uint8)
    for label, name in enumerate(["data_batch_1.bin", "data_batch_2.bin", "test_batch.bin"]):
        (tmp_path / name).write_bytes(bytes([label]) + planes.tobytes())
    (tmp_path / "data_batch_1.bin.gz").write_bytes(gzip.compress((tmp_path / "data_batch_1.bin").read_bytes()))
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
    assert decode(tmp_path / "deep.png", "").getpixel((0, 0)) == 0x8000


@pytest.mark.parametrize(
    "pattern",
    [
        "{}_set/{}/a.png",
        "archive/seg_{0}/seg_{0}/{1}/a.png",
        "{1}/{0}/a.png",
        "data/{}Set/{}/a.png",
        "training_data/{}/{}/a.png",
    ],
)
def test_splits_are_never_taken_for_classes(tmp_path, pattern):
    write_images(tmp_path, *(pattern.format(split, name) for split in ("train", "test") for name in ("cat", "dog")))
    assert [(each.classes, len(each.labels)) for each in open_images(str(tmp_path))] == [(("cat", "dog"), 2)] * 2


def test_folders_that_may_be_splits_of_unknown_names_are_refused(tmp_path):
    write_images(tmp_path, *(f"{split}/{name}/a.png" for split in ("fit", "prueba") for name in ("cat", "dog")))
    with pytest.raises(Error, match=r"fit, prueba hold the same folders, cat, dog.*--eval-data.*--all-files"):
        open_images(str(tmp_path))
    assert open_images(str(tmp_path), strict=False)[0].classes == ("fit", "prueba")


def test_splits_without_classes_and_unclear_ones_are_refused(tmp_path):
    write_images(tmp_path, "flat/train/a.png", "flat/test/a.png")
    with pytest.raises(Error, match="has no class"):
        open_images(str(tmp_path / "flat"))
    write_images(tmp_path, "more/cat/a.png", "more/dog/a.png", "more/test/cat/a.png")
    with pytest.raises(Error, match="unclear what to train on"):
        open_images(str(tmp_path / "more"))


def test_a_class_may_be_named_like_a_split_and_a_folder_in_no_split_is_skipped(tmp_path, caplog):
    write_images(tmp_path, *(f"a/{split}/{name}/a.png" for split in ("train", "test") for name in ("bus", "train")))
    write_images(tmp_path, "a/spare/a.png", "b/flask/a.png", "b/test_tube/old/a.png")
    assert [each.classes for each in open_images(str(tmp_path / "a"))] == [("bus", "train")] * 2
    assert "spare, in no split" in caplog.text
    assert open_images(str(tmp_path / "b"))[0].classes == ("flask", "test_tube")


def test_labels_may_come_from_a_metadata_file(tmp_path):
    write_images(tmp_path, "train/a.png", "train/b.png", "test/c.png")
    (tmp_path / "train" / "metadata.csv").write_text("file_name,label\nb.png,cat\na.png,dog\n")
    train, held_out = open_images(str(tmp_path))
    assert (train.classes, train.labels.tolist(), held_out) == (("cat", "dog"), [1, 0], None)


def test_images_may_come_in_parquet(tmp_path):
    tmp_path = tmp_path / "pets [new]"
    tmp_path.mkdir()
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["dog", "cat"])})
    images = [Image.new("L", (4, 4), level) for level in (10, 20)]
    for split in ("train", "test"):
        rows = datasets.Dataset.from_dict({"image": images, "label": [1, 0]}, features)
        rows.to_parquet(tmp_path / f"{split}-00000-of-00001.parquet")
    train, held_out = open_images(str(tmp_path))
    assert (train.classes, held_out.labels.tolist(), train.load(1).getpixel((0, 0))) == (("dog", "cat"), [1, 0], 20)


@pytest.mark.parametrize(
    ("dtype", "black", "white"), [("f4", 0, 1), ("f4", -1e3, 3e3), ("i4", 0, 2**30), ("u2", 0, 4095)]
)
def test_deep_images_keep_their_contrast_and_their_brightness(tmp_path, dtype, black, white):
    for name, levels in (("dark", (0, 0.2)), ("light", (0.8, 1))):
        pixels = black + (white - black) * np.linspace(*levels, 2500).reshape(50, 50)
        pixels[0, 1] = np.nan if dtype == "f4" else np.iinfo(dtype).max
        (tmp_path / name).mkdir()
        Image.fromarray(pixels.astype(dtype)).save(tmp_path / name / "a.tif")
    pictures, _ = open_images(str(tmp_path))
    assert [np.median(pictures.eight_bits(index)) for index in (0, 1)] == pytest.approx([25.5, 229.5], abs=1)


def png_of_16_bits(pixels):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    header = b"IHDR" + struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, b"IDAT" + rows, b"IEND"]))


def tiff_of_16_bits(pixels):
    tags = {256: 4, 257: 4, 258: 16, 262: 2, 273: 98, 277: 3, 279: pixels.nbytes}
    entries = b"".join(struct.pack(">HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"MM\0*" + struct.pack(">IH", 8, len(tags)) + entries + bytes(4) + pixels.tobytes()


@pytest.mark.parametrize(
    ("name", "pack"),
    [("a.png", png_of_16_bits), ("a.tif", tiff_of_16_bits), ("a.ppm", lambda a: b"P6 4 4 65535\n" + a.tobytes())],
)
def test_colour_images_of_16_bits_load_unless_they_would_turn_black(tmp_path, name, pack):
    def write(label, white):
        (tmp_path / label).mkdir(exist_ok=True)
        (tmp_path / label / name).write_bytes(pack(np.linspace(0, white, 48).reshape(4, 4, 3).astype(">u2")))

    write("dark", 4095)
    write("light", 65535)
    assert np.asarray(open_images(str(tmp_path))[0].eight_bits(1)).max() == 255
    write("light", 4000)
    with pytest.raises(Error, match="would lose their contrast"):
        open_images(str(tmp_path))
