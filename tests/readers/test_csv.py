"""CSV files as people save them give the clean result, or one message with the line."""

import gzip

import numpy as np
import pytest
from readers_files import samples, write_csv
from readers_threads import assert_rows, read, refusal

from matex_comm.readers.csv import index

CLEAN = "0,1.5,2000.25\n1,-3.125,4\n2,0.5,6\n1,7,8.75\n"
DATA, LABELS = [[1.5, 2000.25], [-3.125, 4], [0.5, 6], [7, 8.75]], np.eye(3)[[0, 1, 2, 1]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER = "label,a,b\n"


def quoted(text, delim=","):
    rows = (line.split(delim) for line in text.splitlines())
    return "\n".join(",".join(f'"{field}"' for field in row) for row in rows)


SAME = {
    "clean": CLEAN,
    "header": HEADER + CLEAN,
    "numeric header": "label,400,410\n" + CLEAN,
    "title": "2024 survey, final\nRows,4\n\n" + HEADER + ",cm,kg\n" + CLEAN,
    "title without a header": "Results, by day\n" + CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": (HEADER + CLEAN).replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n,,\n"),
    "comments": "# y a b\n" + CLEAN.replace("4\n", "4\n# checked\n"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": " " + CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " , "),
    "trailing separator": (HEADER + CLEAN).replace("\n", ",\n"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": quoted(EUROPEAN, ";"),
    "thousands points": EUROPEAN.replace("2000", "2.000"),
    "thousands spaces": EUROPEAN.replace("2000", "2\xa0000"),
    "thousands commas": CLEAN.replace("2000.25", '"2,000.25"'),
    "quotes": quoted(HEADER + CLEAN),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "float labels": CLEAN.replace("\n1,", "\n1.0e+00,"),
    "cp1252": ("Größe in µm\n" + CLEAN).encode("cp1252"),
    "utf-16": ("\u0a0d\u0d0a\n" + CLEAN).replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big-endian": ("\ufeff" + CLEAN.replace("-", "\u2212")).encode("utf-16-be"),
    "utf-16, a pair across byte 512": ("a" * 254 + "\U0001f600\n" + CLEAN).encode("utf-16"),
    "utf-32": (HEADER + CLEAN).encode("utf-32"),
    "cp1252 spaces": EUROPEAN.replace("2000", "2\xa0000").encode("cp1252"),
    "cp1252 apostrophes": CLEAN.replace("2000", "2’000").replace("\n", "\r").encode("cp1252"),
    "cp1252 far down": ("\n" * 150 + "#" + "." * 9000 + "\n" + CLEAN)
    .replace("2000", "2\xa0000")
    .encode("cp1252"),
    "cp1252 above utf-8": "Größe\n".encode("cp1252") + CLEAN.replace("-", "\u2212").encode(),
    "shift-jis": ("種類,長さ,幅\n" + CLEAN + "# 終わり、以上\n").encode("shift-jis"),
    "gzip": gzip.compress((HEADER + CLEAN).encode()),
}

REFUSED = {
    "ragged": (CLEAN + "1,2,3,4\n", "line 5: '1,2,3,4' has 4 column(s) where other rows have 3"),
    "ragged first row": ("1,2\n" + CLEAN, "line 1: '1,2' has 2 column"),
    "truncated": (HEADER + "\r\n" + CLEAN + "1,2", "line 7: '1,2' has 2 column"),
    "open quote": (CLEAN + '1,2,"3', "line 5: a quote is not closed"),
    "word": (CLEAN + "1,n/a,3\n", "line 5: column 2 is 'n/a'"),
    "word in the first row": ("1,n/a,3\n" + CLEAN, "line 1: column 2 is 'n/a'"),
    "word as the first label": ("kind,2,3\n" + CLEAN, "line 1: the label is 'kind', but at"),
    "spreadsheet error": (CLEAN + "#REF!,2,3\n", "line 5: the label is '#REF!', but at"),
    "nan": (CLEAN + "1,2,nan\n", "line 5: column 3 is 'nan'"),
    "overflow": (CLEAN + "1,2,1e39\n", "line 5: column 3 is '1e39', too large"),
    "empty cell": (CLEAN + "1,,3\n", "line 5: column 2 is empty"),
    "fractional label": (CLEAN + "0.5,2,3\n", "holds real values as data does (0.5 at"),
    "negative label": (CLEAN + "-1,2,3\n", "line 5: the label is -1, and 5 rows hold 4 different"),
    "huge label": (CLEAN + "20240101,2,3\n", "line 5: the label is 20240101"),
    "label elsewhere": ("a,b,label\n" + CLEAN, "line 1: the header has 'label' in column 3"),
    "row index": (",a,b\n" + CLEAN, "line 1: the first column has no name"),
    "numbered columns": ("0,1,2\n" + CLEAN, "line 1: 0, 1, 2, ... is ambiguous"),
    "numbered columns, decimal commas": ("0;1;2\n" + EUROPEAN, "line 1: 0, 1, 2, ... is"),
    "bare decimal commas": (HEADER + "0,1,5,2,5\n", "line 1: the header has 3 columns"),
    "thousands or decimals": ("0;7\n1;1,234\n", "line 2: '1,234' is ambiguous"),
    "thousands or decimal point": ("0;7\n1;1.234\n", "line 2: '1.234' is ambiguous"),
    "both marks": ("0;1.5\n0;2\n0;3\n1;2,5\n", "line 4: '2,5' seems to have a decimal comma"),
    "empty": ("", "holds no rows"),
    "header only": (HEADER, "line 1: 'label,a,b' is not a label and numbers"),
    "binary": (b"PK\x03\x04\x14\0\0\0", "is not text"),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-12], "truncated or damaged gzip"),
}


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "rows.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize("name", SAME)
def test_messy_files_read_as_clean_ones(save, name):
    path = save(SAME[name])
    for ranks in 1, 2, 3, 4:
        assert_rows(read(ranks, "csv", train_file=path), "training", DATA, LABELS)


@pytest.mark.parametrize("name", REFUSED)
def test_faults_name_the_file_the_line_and_the_cause(save, name):
    content, expected = REFUSED[name]
    path = save(content)
    for ranks in 1, 3:
        message = refusal(ranks, "csv", train_file=path)
        assert message.startswith(str(path)) and expected in message


@pytest.mark.parametrize("name", ["crlf", "cr", "blank lines", "utf-16", "gzip"])
def test_a_piece_may_end_at_any_byte(save, name, monkeypatch):
    path = save(SAME[name])
    for size in range(2, 30, 2):
        monkeypatch.setattr(index, "PIECE_BYTES", size)
        assert_rows(read(3, "csv", train_file=path), "training", DATA, LABELS)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_line_numbers_add_up_over_ranks_and_pieces(save, end, monkeypatch):
    monkeypatch.setattr(index, "PIECE_BYTES", 16)
    path = save((HEADER + (CLEAN + "\n") * 60 + "1,x,3\n" + CLEAN + "1,y,3\n").replace("\n", end))
    for ranks in 1, 2, 5, 7:
        assert "line 302: column 2 is 'x'" in refusal(ranks, "csv", train_file=path)


@pytest.mark.parametrize(
    ("content", "options", "value"),
    [
        ("1;1,234\n", {"decimal": ","}, 1.234),
        ("1;1,234\n", {"decimal": "."}, 1234),
        ("1;1.234\n", {"decimal": ","}, 1234),
        ("1,1.234\n", {}, 1.234),
        ("1:2.5\n", {"delim": ":"}, 2.5),
        ("0,1\n1,2.5\n", {"skip_rows": 1}, 2.5),
    ],
)
def test_options_settle_ambiguity(save, content, options, value):
    sets = read(1, "csv", train_file=save(content), **options)
    assert_rows(sets, "training", [[value]], [[0, 1]])


def test_lines_longer_than_a_piece(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "PIECE_BYTES", 1000)
    data = samples(5, (3000,))
    path = write_csv(tmp_path / "wide.csv", data, [0, 1, 0, 1, 1])
    assert_rows(read(4, "csv", train_file=path), "training", data, np.eye(2)[[0, 1, 0, 1, 1]])


def test_signed_labels_and_classes_span_all_files(tmp_path):
    data = samples(4, (2,)) + 5
    train = write_csv(tmp_path / "train.csv", data, ["-1", "-1", "+1", "1"])
    test = write_csv(tmp_path / "test.csv", data, [1, 1, 1, 1])
    sets = read(2, "CSV", train_file=train, test_file=test)
    assert_rows(sets, "training", data, np.eye(2)[[0, 0, 1, 1]])
    assert_rows(sets, "testing", data, np.eye(2)[[1, 1, 1, 1]])
    assert sets[0].validation_data is None
