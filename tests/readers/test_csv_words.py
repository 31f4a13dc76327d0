"""A CSV with words for labels gives one result, however it was saved."""

import numpy as np
import pytest
from readers_threads import assert_rows, read, refusal

from matex_comm.readers.csv import index

CLEAN = "1.5,2000.25,St. Éloi\n-3.125,4,y\n0.5,6,target\n7,8.75,y\n2,3,target\n"
DATA = [[1.5, 2000.25], [-3.125, 4], [0.5, 6], [7, 8.75], [2, 3]]
NAMES, LABELS = ["St. Éloi", "target", "y"], np.eye(3)[[0, 2, 1, 2, 1]]
HEADER = "a,b,kind\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",").replace("St,", "St.")
QUOTED = CLEAN.replace("St. Éloi", '"St. Éloi"')

SAME = {
    "clean": CLEAN,
    "header": HEADER + CLEAN,
    "numeric header": "400,410,class\n" + CLEAN,
    "title": "Survey, 2024\n2024,5\n\n" + HEADER + "cm,kg,\n" + CLEAN,
    "bom and crlf": "\ufeff" + (HEADER + CLEAN).replace("\n", "\r\n"),
    "blank lines": CLEAN.replace("\n", "\n\n,,\n"),
    "trailing separator": (HEADER + CLEAN).replace("\n", ",\n"),
    "padded": CLEAN.replace(",", " , ").replace("y\n", "y \xa0\n", 1),
    "quoted": QUOTED.replace("y\n", '"y"\n', 1),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": QUOTED.replace(",", "  "),
    "decimal commas": "Survey, 2024\n" + EUROPEAN,
    "thousands": EUROPEAN.replace("2000", "2.000"),
    "units": "a,b,kind\n-,-,\n" + CLEAN,
    "padded with NUL": f"#{600 * '-'}\n" + CLEAN.replace("y\n", "y\0\n", 1),
    "cp1252": CLEAN.encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "accents apart": CLEAN.replace("É", "E\u0301"),
    "no-break space": CLEAN.replace(" ", "\xa0"),
    "end-of-file mark": CLEAN + "\x1a",
}
REFUSED = {
    "cut": (CLEAN + "1,2", "line 6: '1,2' has 2 column(s)"),
    "bad first row": ("n/a,4,y\n" + CLEAN, "line 1: column 1 is 'n/a'"),
    "header again": (HEADER + CLEAN + HEADER + CLEAN, "line 7: column 1 is 'a'"),
    "capitals": (CLEAN + "1,2,Target\n", "Spell them alike"),
    "full stop": (CLEAN + "1,2,target.\n", "the label is 'target.', but at"),
    "full-width letter": (CLEAN + "1,2,\uff59\n", "Spell them alike"),
    "line break": (CLEAN + '1,2,"y\nz"\n', "line 6: a quote is not closed, and a cell cannot hold"),
    "total": (CLEAN + "9,9,Total\n", "line 6: the last row is the only one called 'Total'"),
    "numbered columns": ("0,1,2\n" + CLEAN * 2, "it may name the columns or be a row"),
    "wavelengths": ("1.5,3.5,kind\n" + CLEAN * 2, "it may name the columns or be a row"),
    "one row of y": ("1,2,y\n3,4,n\n5,6,n\n", "it may name the columns or be a row"),
    "a point in a word": ("1.234;St. Éloi\n2;y\n", "'1.234' is ambiguous"),
}


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "PIECE_BYTES", 32)

    def save(content, name="a.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", SAME)
def test_forms(save, name):
    for ranks in 1, 2, 3:
        sets = read(ranks, "csv", train_file=save(SAME[name]), label_column=-1)
        assert_rows(sets, "training", DATA, LABELS)
        assert sets[-1].class_names == NAMES


@pytest.mark.parametrize("name", REFUSED)
def test_faults(save, name):
    content, expected = REFUSED[name]
    for ranks in 1, 3:
        assert expected in refusal(ranks, "csv", train_file=save(content), label_column=-1)


@pytest.mark.parametrize("line", ['"1,234.5","1,045",y\n', "1.234,5;1.045;y\n"])
def test_a_number_with_both_marks_settles_the_others(save, line):
    sets = read(2, "csv", train_file=save(line * 2), label_column=-1)
    assert_rows(sets, "training", [[1234.5, 1045]] * 2, [[1]] * 2)


def test_a_first_word_with_its_accent_apart_is_no_header(save):
    (dataset,) = read(1, "csv", train_file=save("e\u0301,1.5\n" + "é,2.5\nb,3.5\n" * 5))
    assert dataset.class_names == ["b", "é"] and len(dataset.training_data) == 11


def test_a_first_row_of_the_class_y_is_no_header(save):
    sets = read(1, "csv", train_file=save("y,1,2.5\nn,3,4.5\ny,5,6.5\n"))
    assert_rows(sets, "training", [[1, 2.5], [3, 4.5], [5, 6.5]], np.eye(2)[[1, 0, 1]])


@pytest.mark.parametrize("content", ["#f00,1,2\nred,3,4\nred,5,6\n", "red,3,4\n#f00,1,2\n"])
def test_a_word_that_begins_as_a_comment_is_not_lost(save, content):
    assert "may be a comment or a row" in refusal(2, "csv", train_file=save(content))


def test_classes_span_all_files_and_stream(save):
    files = {"train_file": save(CLEAN), "test_file": save("1,2,y\n3,4,Aa\n5,6,y\n", "b.csv")}
    (dataset,) = read(1, "csv", 5, 3, **files, label_column=-1, stream=True)
    assert dataset.class_names == ["Aa", *NAMES]
    np.testing.assert_array_equal(dataset.next_train_batch()[1], np.c_[[0] * 5, LABELS])
    np.testing.assert_array_equal(dataset.next_test_batch()[1], np.eye(4)[[3, 0, 3]])


def test_data_columns_pass_over_remarks_and_follow_each_header(save):
    remarks = ["", '"2,5 cm, bent"', "", "", ""]
    rows = "".join(f"{line},{remark}\n" for line, remark in zip(CLEAN.splitlines(), remarks))
    files = {"train_file": save("a,b,kind,remark\n" + rows)}
    files["test_file"] = save("kind,b,a,remark\ny,2,1,x\ny,4,3,x\n", "b.csv")
    sets = read(2, "csv", **files, label_column="kind", data_columns=["a", "b"])
    assert_rows(sets, "training", DATA, LABELS)
    assert_rows(sets, "testing", [[1, 2], [3, 4]], np.eye(3)[[2, 2]])


def test_words_first_and_a_count_last_are_ambiguous(save):
    path = save("".join(f"{'MFI'[i % 3]},0.{i}5,{7 + i % 4 * 2}\n" for i in range(20)))
    message = refusal(2, "csv", train_file=path)
    assert "holds 3 different words, while the last, label_column=2" in message
