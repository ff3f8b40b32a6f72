import itertools
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, PngImagePlugin

from deel_style_lip.data import Encoding, layouts, rows, sources, split
from deel_style_lip.data.record import TrainingData


@pytest.fixture
def pixels(rng):
    return rng.integers(0, 256, (12, 5, 6), dtype="uint8")


def opened(name, **options):
    source = sources.find(str(name), **options)
    return source, *source.open(source.to_train())


def stored(split):
    return tuple(map(np.concatenate, zip(*split.batches(), strict=True)))


def read(name, divisor=None):
    source, train, *_ = opened(name)
    encoding, (x, y) = Encoding.for_training(source, train, divisor), stored(train)
    return rows.scaled(x, encoding.divisor), encoding.labels(y), encoding


def scored(name, asked=None):
    source = sources.find(str(name))
    return source.open([source.to_score(asked)])[0]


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
        {"train_images": np.asfortranarray(pixels), "train_labels": y.astype(">i2")},
        {"x": pixels, "y": np.char.encode(words, "utf-8")},
        {"x": pixels, "y": np.array([2, 9, 10])[y]},
    ]:
        x, labels, _ = read(npz(tmp_path, **arrays))
        np.testing.assert_allclose(x.reshape(pixels.shape), pixels / 255, rtol=1e-6)
        np.testing.assert_array_equal(labels, y)


def test_grey_images_suit_a_model_however_they_hold_their_channel(pixels):
    def read_for(shape, x):
        return layouts.shaped(x, shape[1:])

    last, first = pixels[..., None], pixels[:, None]
    colour = last.repeat(3, axis=-1)
    pairs = [*itertools.product([pixels, last, colour], [pixels, last, first]), (first, last)]
    pairs += [(colour, colour), (colour, colour.transpose(0, 3, 1, 2))]
    for given, wanted in pairs:
        np.testing.assert_array_equal(read_for(wanted.shape, given), wanted)
    colour[3, 0, 0, 1] += 1
    with pytest.raises(ValueError, match="are in colour"):
        read_for(last.shape, colour)


def test_arrays_that_are_not_read_are_named(pixels, tmp_path):
    data = sources.find(str(npz(tmp_path, x=pixels, y=np.arange(12), x_test=pixels)))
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
    assert "as stored" in encoding.takes


def test_a_model_reads_later_data_as_it_read_its_own(pixels, tmp_path):
    y = np.arange(12) % 2
    *_, trained = read(npz(tmp_path, x=pixels, y=y))
    assert Encoding.from_metadata(trained.to_metadata()) == trained

    def divisor(saved, x):
        metadata = saved.to_metadata() if saved else {}
        return Encoding.for_model(metadata, 2, *opened(npz(tmp_path, x=x, y=y)), None).divisor

    assert [divisor(trained, x) for x in (pixels, pixels / 255)] == [255, 1]
    assert divisor(None, pixels / 255) == 1
    *_, unit = read(npz(tmp_path, x=pixels / 255, y=y))
    others = [pixels.astype("uint16") * 257, pixels * 1.19 - 24, pixels * 1.0]
    cases = [*itertools.product([trained, unit, None], others), (unit, pixels / 127.5 - 1)]
    for saved, x in [*cases, (trained, pixels - 128.0), (None, pixels), (unit, pixels)]:
        with pytest.raises(ValueError, match="--divide-by"):
            divisor(saved, x)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int16", "uint16", "int64"])
def test_the_scale_is_checked_against_the_record_in_any_dtype(dtype, rng, tmp_path):
    y, (first, later) = np.arange(300) % 2, rng.gamma(4, 100, (2, 300, 5))
    x, _, encoding = read(npz(tmp_path, x=first, y=y))
    record = TrainingData.of(rows.Rows.of(x)).to_metadata()
    later[0, 0] = 30_000  # an outlier is no change of scale

    def divisor(metadata, x):
        given = opened(npz(tmp_path, x=np.minimum(x, 30_000).astype(dtype), y=y))
        return Encoding.for_model(metadata, 2, *given, None).divisor

    for metadata in (record, record | encoding.to_metadata()):
        assert divisor(metadata, later) == 1
        for changed in (later * 10, later / 10, later + 3000):
            with pytest.raises(ValueError, match="unlike the data.*--divide-by"):
                divisor(metadata, changed)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.ones(2)}, "found images"),
        ({"x": np.ones((0, 2)), "y": np.ones(0)}, "no samples"),
        ({"x": np.ones((3, 2)), "y": np.ones(2)}, "do not match"),
        ({"x": [[0.0], [np.nan]], "y": [0, 1]}, "Input 1 holds NaN"),
        ({"x": np.eye(2), "y": [0.5, 1]}, "must be classes"),
        ({"x": np.eye(2), "y": [1, 1]}, "two classes"),
        ({"x": np.eye(2), "y": [b"caf\xe9", b"tea"]}, "caf.*not UTF-8"),
        ({"x": np.eye(2), "y": np.zeros(2, "i4,f4")}, "whole numbers or text"),
        ({"x": np.zeros(2, "i4,f4"), "y": [0, 1]}, "must be numbers"),
        ({"x": 1.0, "y": 1}, "no samples"),
        ({"x": np.eye(2), "y": np.array(["a", None])}, "pickled"),
    ],
)
def test_a_bad_npz(arrays, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(npz(tmp_path, **arrays))


def test_a_damaged_or_oversized_npz(pixels, tmp_path):
    file = npz(tmp_path, x=pixels, y=np.arange(12))
    whole = file.read_bytes()
    for content in (whole[:300], whole[:300] + bytes(50) + whole[350:]):
        file.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            read(file)
    for shape, by_columns in [((10**8, 1), False), ((2, 10**8), False), ((10**6, 2000), True)]:
        with zipfile.ZipFile(file, "w") as archive:  # headers alone: nothing else may be read
            for key, size in [("x", shape), ("y", shape[:1])]:
                with archive.open(f"{key}.npy", "w") as member:
                    header = {"descr": "|u1", "fortran_order": by_columns, "shape": size}
                    np.lib.format.write_array_header_1_0(member, header)
        with pytest.raises(ValueError, match="limit"):
            read(file)


def test_an_npz_comes_in_small_batches_of_its_own_dtype(pixels, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_VALUES_PER_CHUNK", 150)
    np.savez_compressed(tmp_path / "data.npz", x=pixels, y=np.arange(12))
    found = scored(tmp_path / "data.npz")
    assert [(len(x), x.dtype) for x, _ in found.batches()] == [(n, "uint8") for n in (5, 5, 2)]
    np.testing.assert_equal(stored(found), (pixels, np.arange(12)))


@pytest.mark.parametrize("in_memory", [0, 10**6])
def test_a_spool_gives_any_rows_and_leaves_no_file(in_memory, pixels, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_MOST_BYTES_IN_MEMORY", in_memory or 100)
    held = rows.Rows.of(rows.Spool(np.array_split(pixels, 5), tmp_path), 2).subset([9, 3, 11])
    np.testing.assert_array_equal(held[[2, 0]], pixels[[11, 9]] / 2)
    assert not any(tmp_path.iterdir())
    with pytest.raises(OSError, match="GB"):
        rows.Spool([pixels], tmp_path, count=10**14)
    with pytest.raises(ValueError, match="alike"):
        rows.Spool([pixels, pixels / 2], tmp_path)


@pytest.mark.parametrize(
    ("names", "held_out"),
    [
        *((["train", name], name) for name in ("valid", "eval", "test_set", "dev", "val2017")),
        (["seg_train", "seg_test"], "seg_test"),
        (["train", "val", "test"], "test"),
        (["train", "test", "test_hard", "extra"], "test"),
        (["train", "unseen"], None),
        (["train", "test_a", "test_b"], None),
    ],
)
def test_the_held_out_split_is_used_or_asked_about(names, held_out, tmp_path):
    for index, name in enumerate(names):
        save(Image.new("L", (2, 2), index), tmp_path / "images" / name / "a" / "1.png")
    arrays = {f"{key}_{name}": [index] for index, name in enumerate(names) for key in "xy"}
    for data in (tmp_path / "images", npz(tmp_path, **arrays)):
        source = sources.find(str(data))
        assert stored(scored(data, names[-1]))[0].max() == len(names) - 1
        assert source.to_train(names[-1]) == [names[0], names[-1]]
        with pytest.raises(ValueError, match="no labelled split is called 'other'"):
            source.to_score("other")
        if held_out:
            assert [names[0], source.to_score()] == source.to_train() == [names[0], held_out]
            assert names[0] in source.skipped([held_out])[0]
            continue
        for choose in (source.to_score, source.to_train):
            with pytest.raises(ValueError, match=f"{names[-1]}.*--split"):
                choose()


def test_stray_and_unlabelled_images_do_not_lead_to_the_training_split(tmp_path):
    def add(*names):
        for name in names:
            save(Image.new("L", (2, 2)), tmp_path / name)
        return sources.find(str(tmp_path))

    with pytest.raises(ValueError, match="test without labels.*--split"):
        add("train/a/1.png", "test/1.png").to_score()
    source = add("val/a/1.png")
    assert source.to_score() == "val"
    assert source.skipped(["val"]) == ["Skipped the split(s) train, test (it has no labels)."]
    source = add("test/a/1.png")
    assert source.to_score() == "test"
    assert str(tmp_path / "test" / "1.png") in source.notes[0]
    with pytest.raises(ValueError, match="x_test without labels.*--split"):
        scored(npz(tmp_path, x=[1], y=[1], x_test=[1]))


def test_other_pairs_of_arrays_are_no_splits(pixels, tmp_path):
    y = np.arange(12) % 2
    source = sources.find(
        str(npz(tmp_path, x=pixels, y=y, x_mean=pixels[0], y_mean=0.5, val_idx=y))
    )
    assert source.to_train() == [source.to_score()] == ["all"]
    source = sources.find(str(npz(tmp_path, x_train=pixels, y_train=y, x_more=pixels, y_more=y)))
    assert source.to_train("train") == ["train"]


def test_links_are_read_or_counted(tmp_path):
    for name in ("data/a/1.png", "elsewhere/2.png"):
        save(Image.new("L", (2, 2)), tmp_path / name)
    for name, target in [("more", "elsewhere"), ("gone.png", "nowhere"), ("loop", "data")]:
        (tmp_path / "data" / "a" / name).symlink_to(tmp_path / target)
    source, train = opened(tmp_path / "data")
    assert len(train) == 2
    assert source.notes[0].startswith("Skipped 2 file(s)") and "gone.png" in source.notes[0]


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
    source, train = opened(tmp_path)
    assert stored(train)[0].shape == train.shape == (13, 5, 6, 3)
    skipped, resized = *source.notes, *train.notes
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
    assert encoding.labels(stored(scored(tmp_path))[1]).tolist() == [1]


def test_a_test_folder_that_lacks_a_class(tmp_path):
    for name in ["train/a/1.png", "train/b/1.png", "test/b/1.png"]:
        save(Image.new("L", (2, 2)), tmp_path / name)
    *_, encoding = read(tmp_path)
    assert encoding.labels(stored(scored(tmp_path))[1]).tolist() == [1]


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


def two_frames(path):
    Image.new("RGB", (2, 2)).save(
        path, save_all=True, append_images=[Image.new("RGB", (2, 2), "red")]
    )


def long_text(path):
    text = PngImagePlugin.PngInfo()
    text.add_text("comment", "a" * 2**21, zip=True)
    Image.new("L", (2, 2)).save(path, pnginfo=text)


def deep_tiff(path):
    Image.new("RGB", (2, 2)).save(path)
    path.write_bytes(path.read_bytes().replace(b"\x08\0" * 3, b"\x10\0" * 3) + bytes(12))


def deep_png(path):
    path.write_bytes(tf.io.encode_png(np.full((2, 2, 3), 300, "uint16")).numpy())


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        *((f"bad.{kind}", two_frames, "2 frames") for kind in ("gif", "tif", "png", "webp")),
        ("bad.png", deep_png, "8 bits"),
        ("bad.tif", deep_tiff, "8 bits"),
        ("bad.ppm", lambda path: path.write_bytes(b"P6 1 1 65535 123456"), "8 bits"),
        ("bad.ppm", lambda path: path.write_bytes(b"P6 4"), "cannot read"),
        ("bad.png", long_text, "cannot read"),
    ],
)
def test_an_image_is_never_read_in_part(name, write, message, tmp_path):
    (tmp_path / "class").mkdir()
    write(tmp_path / "class" / name)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path)


@pytest.mark.parametrize("kind", ["png", "tif", "webp"])
def test_an_image_on_its_side_is_turned_once(kind, pixels, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(
        Image.fromarray(np.rot90(pixels[0])), tmp_path / "a" / f"1.{kind}", exif=exif, lossless=True
    )
    np.testing.assert_array_equal(stored(scored(tmp_path))[0][0, ..., 0], pixels[0])


def test_tensorflow_datasets(tfds, tmp_path):
    with tfds.testing.mock_data(num_examples=20, data_dir=tmp_path):
        x, y, encoding = read("fashion_mnist")
        _, mixed, *_ = opened("cats_vs_dogs", image_size=(7, 9))
        _, smaller, _ = opened("fashion_mnist", image_size=(7, 9))
        with pytest.raises(ValueError, match="--image-size"):
            sources.find("cats_vs_dogs")
    assert x.shape == (20, 28, 28, 1)
    assert encoding.divisor == 255
    assert encoding.classes[:2] == ("T-shirt/top", "Trouser")  # not sorted
    assert [stored(part)[0].shape for part in (mixed, smaller)] == [(20, 7, 9, 3), (20, 7, 9, 1)]
    assert set(mixed.classes) == {"cat", "dog"}


def test_a_data_set_that_names_its_classes_late_and_calls_a_split_val(tfds, tmp_path, monkeypatch):
    class Late(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = "late", tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "x": tfds.features.Image(shape=(2, 2, 1)),
                "y": tfds.features.ClassLabel(num_classes=2),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("x", "y"),
            )

        def _split_generators(self, manager):
            self.info.features["y"].names = ["plane", "car"]
            examples = self._generate_examples
            return {"train": examples([0, 1]), "val": examples([1] * 3), "test": examples([-1])}

        def _generate_examples(self, labels):
            return enumerate({"x": np.full((2, 2, 1), 9, "uint8"), "y": y} for y in labels)

    monkeypatch.setattr(tfds, "builder", lambda name: Late(data_dir=tmp_path))
    source, _, val = opened("late")
    assert (source.classes, source.unlabelled) == (("plane", "car"), ("test",))
    assert (val.name, val.classes) == ("val", {"car": 3})
    earlier = Encoding(("0", "1"), 255, "pixels up to 255").to_metadata()
    assert Encoding.for_model(earlier, 2, source, val, None).classes == ("plane", "car")


def test_holding_out_keeps_every_class():
    classes = np.array([0] * 10 + [1] * 2 + [3])
    assert classes[split.held_out(classes, 0.2)].tolist() == [0, 0, 1]
