"""CSV tables, .npy files, and folders with a file of labels."""

import numpy as np
import pytest
from PIL import Image

import cw_jax as cw

CLEAN = "age,member,debt,label\n30,True,0.5,1\n41,False,12.25,0\n"
SAVED = {
    "clean": CLEAN,
    "Excel": "\ufeff" + CLEAN.replace("\n", "\r\n").upper() + ",,,\r\n",
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "a title and spaces": "Loans of 2026\n\n" + CLEAN.replace(",", " , "),
    "pandas": ",age,member,debt,label\n0,30,True,0.5,1.0\n1,41,False,12.25,0.0",
    "labels first, and an empty column": '"class","age","member","debt",\n1,30,1,0.5,\n\n0,41,0,"12.25",\n',
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(name, tmp_path):
    (path := tmp_path / "loans.csv").write_bytes(SAVED[name].encode())
    data = cw.load_data(path)
    assert data.x.tolist() == [[30, 1, 0.5], [41, 0, 12.25]] and data.labels.tolist() == [1, 0]


def test_a_named_column_of_class_names(tmp_path):
    (path := tmp_path / "loans.csv").write_text("age,Outcome\n30,paid\n41,late\n")
    data = cw.load_data(path, labels="outcome", classes=["late", "paid"])
    assert (data.labels.tolist(), data.class_names, data.names) == ([1, 0], ["late", "paid"], ["line 2", "line 3"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0.5", ""), "Line 2 .* under 'debt'"),
        (CLEAN.replace("0.5", "low"), "Line 2 .* 'low'"),
        (CLEAN.replace("12.25", '"1,225"'), "thousands"),
        (CLEAN.replace("12.25", "12,25"), "no name"),
        (CLEAN.replace(",0\n", ",\n"), "Line 3 .* no label"),
        (CLEAN.replace("label", "paid"), "no column named label"),
        (CLEAN.replace(",0\n", ",no\n"), "give classes"),
        ("age,label\n", "only a header"),
        ("", "no table"),
    ],
)
def test_a_bad_table_names_its_cause(text, message, tmp_path):
    (path := tmp_path / "loans.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        cw.load_data(path)


def test_two_npy_files(tmp_path):
    np.save(x := tmp_path / "x.npy", np.arange(12.0).reshape(6, 2))
    np.save(y := tmp_path / "y.npy", [0, 0, 0, 1, 1, 1])
    assert cw.load_data(x, labels=y).x.sum() == 66
    assert cw.load_data(x, labels=y, count=2).labels.tolist() == [0, 1]
    with pytest.raises(ValueError, match="Give labels"):
        cw.load_data(x)
    np.save(y, np.array([{}] * 6))
    with pytest.raises(ValueError, match="of numbers"):
        cw.load_data(x, labels=y)


@pytest.fixture
def photos(tmp_path):
    for name, shade in (("a 1.png", 10), ("2.png", 20), ("unlisted.png", 30)):
        Image.new("L", (2, 2), shade).save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        "filename,label,name\na 1.png,1,dog\n2.png,0,cat\n",
        "a 1.png,1\n2.png,0\n",
        "species;photo\ndog;./a 1.png\ncat;2.PNG\n",
        "id,label\na 1,dog\n2,Cat\n",
    ],
)
def test_a_flat_folder_with_labels(text, photos):
    (photos / "labels.csv").write_text(text)
    data = cw.load_data(photos, classes=["cat", "dog"])
    assert (data.x[:, 0, 0, 0].tolist(), data.labels.tolist(), data.names) == ([10, 20], [1, 0], ["a 1.png", "2.png"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gone.png,1\n2.png,0\n", "Line 1 .* 'gone.png'"),
        ("2.png,1\n2.png,0\n", "Lines 1 and 2"),
        ("2.png,1,7\n", "3 columns"),
    ],
)
def test_a_bad_file_of_labels_names_its_cause(text, message, photos):
    (table := photos / "truth.txt").write_text(text)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        cw.load_data(photos, labels=table)


def test_a_table_as_numpy_saves_it_keeps_its_labels_and_its_column_names(tmp_path):
    np.savetxt(tmp_path / "t.csv", [[0.5, 7, 12], [0.25, 8, 0]], delimiter=",", header="a,b,label", comments="")
    data = cw.load_data(tmp_path / "t.csv")
    assert data.labels.tolist() == [12, 0] and data.feature_names == ["a", "b"] and len(data) == 4
