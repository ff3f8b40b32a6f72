"""CSV files as people save them, and the schema of a table."""

import numpy as np
import pandas as pd
import pytest

from deel_style_lip import Schema
from deel_style_lip.data.csv_files import CsvFile

CLEAN = "heat,flow,région\n1.5,-2,NA\n,0.25,süd\n3,1e3,NA\n"
EXPECTED = [[1.5, 0, -2, 1, 0], [2.25, 1, 0.25, 0, 1], [3, 0, 1000, 1, 0]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def read(tmp_path, content, as_text=None):
    path = tmp_path / "table.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return pd.concat(CsvFile.open(path).parts(as_text))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        EUROPEAN,
        CLEAN.replace(",", ";"),
        EUROPEAN.replace(";", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "Plant 7, week 3\n\n" + EUROPEAN,
        "Plant 7,,\n,,\n" + CLEAN,
        "sep=;\n" + EUROPEAN,
        CLEAN.replace("\n", "\n\n") + ",,\n  \n",
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n,", "\n?,"),
        CLEAN.replace("\n,", "\n#N/A,").replace("-", "−"),
        CLEAN.replace("1.5", '"1.5"').rstrip(),
    ],
)
def test_a_file_gives_the_clean_result(content, tmp_path):
    schema, _ = Schema.inferred(read(tmp_path, content))
    assert schema.feature_names == [
        "heat",
        "heat is missing",
        "flow",
        "région = NA",
        "région = süd",
    ]
    for as_text in (None, ["région"]):
        np.testing.assert_array_equal(schema.encode(read(tmp_path, content, as_text)), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "is empty"),
        ("a,b\n", "no rows below"),
        ("0.01,0.02\n5,1\n", "needs a header of names"),
        ("a,b\nx,1\nTotal,1\n", "line 3 holds totals"),
        ("a,b,a\n1,2,3\n", "'a' twice"),
        (CLEAN.replace("1e3", "1,000"), "line 4 has more cells"),
        (CLEAN.replace("1e3", '"1,000"'), "line 4 has '1,000'"),
        (CLEAN.replace("1.5", '"1,5"'), "line 2 has '1,5'"),
        (EUROPEAN.replace("1e3", "1.000"), "line 4 has '1.000'"),
        ("a,b\n1,5%\n2,7%\n3,8%\n", "line 2 has '5%'"),
        (CLEAN.replace("1e3", "inf"), "inf in line 4"),
        (CLEAN.replace("1e3", "broken"), "'flow' must hold numbers"),
    ],
)
def test_a_doubtful_file_gets_a_message(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        Schema.inferred(read(tmp_path, content))


def test_what_is_no_measurement_is_left_out_with_a_note(rng):
    frame = pd.DataFrame(
        {
            "Unnamed: 0": range(60),
            "pumpID": rng.permutation(1000)[:60],
            "serial": [f"S-{i}" for i in range(60)],
            "remark": [f"note {i // 2}" for i in range(60)],
            "day": pd.date_range("2020-01-01", periods=60).astype(str),
            "site": 7,
            "hours": rng.permutation(1000)[:60],
            "on": rng.random(60) < 0.5,
            "code": rng.integers(1, 3, 60),
        }
    )
    schema, notes = Schema.inferred(frame, categorical=["code"])
    assert schema.feature_names == ["hours", "on = False", "on = True", "code = 1", "code = 2"]
    assert schema.identifiers == ("Unnamed: 0", "pumpID", "serial")
    assert [note.split("'")[1] for note in notes] == list(frame.columns[:6])


def test_columns_are_matched_by_name(tmp_path):
    frame = read(tmp_path, CLEAN)
    schema, _ = Schema.inferred(frame)
    other = frame.iloc[:, ::-1].rename(columns=str.upper).assign(more="x")
    np.testing.assert_array_equal(schema.encode(other), EXPECTED)
    with pytest.raises(ValueError, match="no column named 'flow'"):
        schema.encode(frame.drop(columns="flow"))
    with pytest.raises(ValueError, match="'région' has the category 'west' in line 3"):
        schema.encode(frame.replace("süd", "west"))
