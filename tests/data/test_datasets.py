import itertools

import numpy as np
import pytest
from PIL import Image

from deel_style_lip.data import Encoding, sources, split


@pytest.fixture
def pixels(rng):
    return rng.integers(0, 256, (12, 5, 6), dtype="uint8")


def read(source, divisor=None):
    data = sources.load(str(source))
    encoding = Encoding.for_training(data, data.train, divisor)
    return encoding.inputs(data.train), encoding.labels(data.train), encoding


def npz(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


def test_an_npz_as_people_save_it(pixels, tmp_path):
    y = np.arange(12) % 3
    words = np.array(["ant", "bee", "émeu"])[y]
    for arrays in [
        {"x": pixels, "y": y},
        {"X": pixels[..., None], "Y": y[:, None] * 1.0},
        {"x_train": pixels / 255, "y_train": np.eye(3)[y]},
        {"x": pixels, "y": words},
        {"x": pixels, "y": np.char.encode(words, "utf-8")},
        {"x": pixels, "y": np.array([2, 9, 10])[y]},
    ]:
        x, labels, _ = read(npz(tmp_path, **arrays))
        np.testing.assert_allclose(x.reshape(pixels.shape), pixels / 255, rtol=1e-6)
        np.testing.assert_array_equal(labels, y)


def test_grey_images_suit_a_model_however_they_hold_their_channel(pixels):
    def read_for(shape, x):
        return Encoding(("a", "b"), 1, "numbers").inputs(split.Split(x, None), shape)

    last, first = pixels[..., None], pixels[:, None]
    colour = last.repeat(3, axis=-1)
    pairs = [*itertools.product([pixels, last, colour], repeat=2), (first, last), (pixels, first)]
    for given, wanted in pairs:
        np.testing.assert_array_equal(read_for(wanted.shape, given), wanted)
    colour[3, 0, 0, 1] += 1
    with pytest.raises(ValueError, match="1 of these 12 are in colour"):
        read_for(last.shape, colour)


def test_arrays_that_are_not_read_are_named(pixels, tmp_path):
    data = sources.load(str(npz(tmp_path, x=pixels, y=np.arange(12), x_test=pixels)))
    assert data.notes == ("Skipped the arrays x_test.",)


def test_values_that_may_be_pixels_are_not_guessed(pixels, tmp_path):
    y = np.arange(12) % 2
    for x in (pixels.astype("float32"), pixels.astype("int64"), pixels.reshape(12, -1)):
        with pytest.raises(ValueError, match="--divide-by"):
            read(npz(tmp_path, x=x, y=y))
        assert read(tmp_path / "data.npz", 255)[0].max() <= 1
    table = np.c_[np.arange(12) * 7.0, y]
    x, _, encoding = read(npz(tmp_path, x=table, y=y))
    np.testing.assert_array_equal(x, table)
    assert "as stored" in encoding.units


def test_a_model_reads_later_data_as_it_read_its_own(pixels, tmp_path):
    y = np.arange(12) % 2
    *_, trained = read(npz(tmp_path, x=pixels, y=y))
    assert Encoding.from_metadata(trained.to_metadata()) == trained

    def divisor(saved, x):
        data = sources.load(str(npz(tmp_path, x=x, y=y)))
        return Encoding.for_model(saved, 2, data, data.train, None).divisor

    assert [divisor(trained, x) for x in (pixels, pixels / 255)] == [255, 1]
    assert divisor(None, pixels / 255) == 1
    for saved, x in [(trained, pixels * 1.0), (trained, pixels - 128.0), (None, pixels)]:
        with pytest.raises(ValueError, match="--divide-by"):
            divisor(saved, x)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.ones(2)}, "found images"),
        ({"x": np.ones((0, 2)), "y": np.ones(0)}, "no samples"),
        ({"x": np.ones((3, 2)), "y": np.ones(2)}, "do not match"),
        ({"x": [[0.0], [np.nan]], "y": [0, 1]}, "input 1 holds NaN"),
        ({"x": np.eye(2), "y": [0.5, 1]}, "must be classes"),
        ({"x": np.eye(2), "y": [1, 1]}, "two classes"),
        ({"x": np.eye(2), "y": np.array(["a", None])}, "pickled"),
    ],
)
def test_a_bad_npz(arrays, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(npz(tmp_path, **arrays))


def test_a_damaged_or_oversized_npz(pixels, tmp_path, monkeypatch):
    file = npz(tmp_path, x=pixels, y=np.arange(12))
    whole = file.read_bytes()
    for content in (whole[:300], whole[:300] + bytes(50) + whole[350:]):
        file.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            read(file)
    file.write_bytes(whole)
    monkeypatch.setattr(split, "MOST_VALUES", 100)
    with pytest.raises(ValueError, match="limit"):
        read(file)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def test_a_folder_as_people_keep_it(pixels, tmp_path):
    for index, name in enumerate(["a.png", "b.PNG", "c.bmp", "d.tif", "e.png", "f.png"] * 2):
        image = Image.fromarray(pixels[index]).convert(
            ["L", "RGB", "RGBA"][index % 3 * (name[0] != "c")]
        )
        save(image, tmp_path / ["car", "train"][index // 6] / name)
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    save(Image.fromarray(np.rot90(pixels[0])), tmp_path / "car" / "a.png", exif=exif)
    for stray in ["notes.txt", "car/Thumbs.db", "car/._a.png", "__MACOSX/car/a.png"]:
        (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / stray).write_text("not an image")
    x, y, encoding = read(tmp_path)
    np.testing.assert_allclose(x[..., 0], pixels / 255, rtol=1e-6)
    assert x.shape[-1] == 1
    assert encoding.classes == ("car", "train")
    assert y.tolist() == [0] * 6 + [1] * 6

    save(Image.new("RGB", (20, 9), "red"), tmp_path / "car" / "large.jpg")
    data = sources.load(str(tmp_path))
    assert data.train.x.shape == (13, 5, 6, 3)
    skipped, resized = data.notes
    assert resized == "Resized 1 of 13 images to 5x6."
    assert skipped.startswith("Skipped 2 file(s)") and "Thumbs.db" in skipped


def test_files_that_are_not_read_are_named(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat" / "1.HEIC").write_text("a phone's photo")
    with pytest.raises(ValueError, match="no images.*1.HEIC"):
        read(tmp_path)


@pytest.mark.parametrize("spellings", [("\u00e9", "e\u0301"), ("e\u0301", "\u00e9")])
def test_an_accent_in_either_spelling(spellings, tmp_path):
    for name in ["train/a", f"train/{spellings[0]}", f"test/{spellings[1]}"]:
        save(Image.new("L", (2, 2)), tmp_path / name / "1.png")
    *_, encoding = read(tmp_path)
    assert encoding.labels(sources.load(str(tmp_path)).test).tolist() == [1]


def test_a_test_folder_that_lacks_a_class(tmp_path):
    for name in ["train/a/1.png", "train/b/1.png", "test/b/1.png"]:
        save(Image.new("L", (2, 2)), tmp_path / name)
    *_, encoding = read(tmp_path)
    assert encoding.labels(sources.load(str(tmp_path), test_only=True).test).tolist() == [1]


@pytest.mark.parametrize(
    ("mode", "message"), [("RGBA", "transparent"), ("I;16", "8 bits"), ("", "read")]
)
def test_a_bad_image_is_named(mode, message, tmp_path):
    file = tmp_path / "class" / "bad.png"
    save(Image.new(mode or "L", (2, 2)), file)
    if not mode:
        file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(ValueError, match=f"bad.png.*{message}"):
        read(tmp_path)


def test_tensorflow_datasets(tfds, tmp_path):
    with tfds.testing.mock_data(num_examples=20, data_dir=tmp_path):
        x, y, encoding = read("fashion_mnist")
        mixed = sources.load("cats_vs_dogs", image_size=(7, 9))
        with pytest.raises(ValueError, match="--image-size"):
            sources.load("cats_vs_dogs")
    assert x.shape == (20, 28, 28, 1)
    assert encoding.divisor == 255
    assert encoding.classes[:2] == ("T-shirt/top", "Trouser")  # not sorted
    assert mixed.train.x.shape == (20, 7, 9, 3)
    assert set(mixed.train.names) == {"cat", "dog"}


def test_holding_out_keeps_every_class():
    names = np.array(["a"] * 10 + ["b"] * 2 + ["c"])
    rest, held = split.Split(np.arange(13), names).hold_out(0.2)
    assert held.names.tolist() == ["a", "a", "b"]
    assert sorted([*rest.x, *held.x]) == list(range(13))
