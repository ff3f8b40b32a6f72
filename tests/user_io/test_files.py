"""A full disk, a kill or a damaged file loses nothing, and gives one clear error."""

import signal
import zipfile

import numpy as np
import pytest
from programs.failing_disk import WRITERS, new_model
from support import PROGRAMS, mlp, python

import deel_style_lip as lip
from deel_style_lip.user_io import files

PROGRAM = PROGRAMS / "failing_disk.py"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def written(folder, names):
    for name in names:
        WRITERS[name](new_model(), folder / name)
    return contents(folder)


def test_a_full_disk_leaves_every_artefact_whole(tmp_path):
    names = list(WRITERS)
    earlier = written(tmp_path, names)
    output = python(PROGRAM, tmp_path, "full", *names).stdout
    assert output.splitlines() == [f"refused {name}" for name in names]
    assert contents(tmp_path) == earlier
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("name", ["m.keras", "served/1"])
def test_a_kill_in_the_middle_of_a_write(name, tmp_path):
    earlier = written(tmp_path, [name])
    result = python(PROGRAM, tmp_path, "killed", name, check=False)
    assert result.returncode == -signal.SIGXFSZ
    assert earlier.items() <= contents(tmp_path).items()
    assert [path.name for path in (tmp_path / name).parent.glob("[!.]*")] == [name.split("/")[-1]]
    assert not earlier.items() <= written(tmp_path, [name]).items()  # the next write succeeds


@pytest.mark.parametrize("in_one_step", [True, False])
def test_a_folder_replaces_a_folder(in_one_step, tmp_path, monkeypatch):
    if not in_one_step:
        monkeypatch.setattr(files, "_exchanged", lambda *_: False)
    for name in "ab":
        with files.staged(tmp_path / "1") as draft:
            draft.mkdir()
            (draft / "ours").write_text(name)
    assert contents(tmp_path) == {tmp_path / "1" / "ours": b"b"}


def test_keras_export_keeps_other_files_in_its_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    mlp().export(tmp_path, verbose=False)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert (tmp_path / "saved_model.pb").exists()


def test_a_damaged_model_file(tmp_path):
    model, path = mlp(), tmp_path / "m.keras"
    model.save(path)
    x = np.ones((1, 6), "float32")
    np.testing.assert_array_equal(lip.load_model(path)(x), model(x))

    whole = path.read_bytes()
    weight = whole.index(model.get_weights()[0].tobytes())
    for content in (b"", whole[:-30], whole[:weight] + b"\1\1\1\1" + whole[weight + 4 :]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="m.keras: .*damaged"):
            lip.load_model(path)
    zipfile.ZipFile(path, "w").close()
    with pytest.raises(ValueError, match="config.json"):
        lip.load_model(path)
    with pytest.raises(FileNotFoundError, match="no such file"):
        lip.load_model(tmp_path / "absent.keras")
