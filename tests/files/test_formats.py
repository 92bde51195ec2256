"""A table reads the same in every file format, compression and encoding."""

import csv
import datetime as dt
import io
import json
import subprocess
import sys
import zipfile
from compression import bz2, gzip, lzma, zstd

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal
from pyarrow import parquet
from sklearn.datasets import dump_svmlight_file

from jaxnn import read_table
from jaxnn.files import limits
from jaxnn.files.tables import read_blocks, read_names

pytestmark = pytest.mark.filterwarnings("ignore::jaxnn.schema.errors.TableWarning")


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "code": [f"{n:03}" for n in rng.integers(200, size=60)],
            "price": rng.normal(0, 3000, 60).round(2),
            "count": rng.integers(5000, size=60),
            "city": rng.choice(["Zürich", "Paris, FR", "None", 'a "b"; c', "two\n\nlines é"], 60),
            "day": np.datetime64("2023-01-01", "us") + rng.integers(700, size=60).astype("m8[D]"),
            "label": rng.choice(["yes", "no"], 60),
        }
    )
    frame.loc[40:, "city"] = "Oslo"
    for row_index, name in enumerate(["price", "city", "day"], 7):
        frame.loc[row_index, name] = np.nan
    return frame


def make_csv_writer(encoding="utf-8", edit=str, compress=bytes, **options):
    def write_csv(table, path):
        path.write_bytes(compress(edit(table.to_csv(index=False, **options)).encode(encoding)))

    return write_csv


def write_with_digit_groups(table, path):
    swap_marks = str.maketrans(",.", ".,")
    columns = {
        c: table[c].map(lambda x: f"{x:,}".translate(swap_marks)) for c in ("price", "count")
    }
    table.assign(**columns).to_csv(path, sep=";", index=False)


def write_with_padding(table, path):
    text = table.to_csv(index=False, sep="|", lineterminator="\r\n").replace("\r\n", "|| \n")
    path.write_text(text.replace("|", "  | "), "utf-8")


def write_concatenated(table, path):
    parts = (part.to_csv(index=False).encode("utf-8-sig") for part in (table[:45], table[45:]))
    path.write_bytes(b"".join(parts))


def write_xlsx(table, path):
    with path.open("wb") as file:
        table.to_excel(file, index=False, startrow=2, startcol=1, engine="openpyxl")


DATE_FORMATS = (
    "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%d-%b-%y %I:%M %p",
)  # fmt: skip
WRITERS = {
    "plain": make_csv_writer(),
    "tabs": make_csv_writer(sep="\t", na_rep="NA"),
    "decimal commas": make_csv_writer(sep=";", decimal=",", na_rep="?"),
    "quoted decimal commas": make_csv_writer(decimal=",", quoting=csv.QUOTE_ALL),
    "crlf": make_csv_writer(lineterminator="\r\n"),
    "cr": make_csv_writer(edit=lambda text: text.replace("\n", "\r")),
    "blank rows": make_csv_writer(
        lineterminator="\r\n", edit=lambda text: text.replace("\r\n", "\n\n  \n,,,,,\n")
    ),
    "sep line": make_csv_writer(sep=";", edit="sep=;\n{}".format),
    "fenced": make_csv_writer(edit="```csv\n{}```\n".format),
    "title": make_csv_writer(edit='Sales, by city\n\n"Made by",me\n{}'.format),
    "padded title": make_csv_writer(edit="Sales,,,,,\n{}".format),
    **{name: make_csv_writer(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    **{date_format: make_csv_writer(date_format=date_format) for date_format in DATE_FORMATS},
    **{
        codec.__name__: make_csv_writer(compress=codec.compress)
        for codec in (gzip, bz2, lzma, zstd)
    },
    "digit groups": write_with_digit_groups,
    "padded": write_with_padding,
    "concatenated": write_concatenated,
    "parquet": lambda table, path: table.to_parquet(path, row_group_size=25),
    "xlsx": write_xlsx,
}


@pytest.mark.parametrize("name", WRITERS)
def test_round_trip_whole_and_in_blocks(table, name, path, monkeypatch):
    WRITERS[name](table, path)
    assert_frame_equal(read_table(path), table, check_exact=True)
    monkeypatch.setattr(limits, "BLOCK_SIZE", 700)
    blocks = list(read_blocks(path))
    assert len(blocks) > 2
    assert_frame_equal(pd.concat(blocks), table, check_exact=True)


def test_columns_are_numbered_without_a_header(table, path):
    table.to_csv(path, header=False, index=False)
    assert_frame_equal(read_table(path), table.set_axis(range(6), axis=1))


@pytest.mark.slow
def test_public_files_match_their_index(data):
    for entry in json.loads((data / "messy/index.json").read_text()):
        frame = read_table(data / "messy" / entry["file"])
        assert frame.shape == (entry["rows"], entry["columns"]), entry["file"]
        assert list(frame.select_dtypes("number")) == entry["numeric"]
        assert list(frame.select_dtypes(exclude="number")) == entry["non_numeric"]
        assert frame.isna().sum().sum() == entry["missing_cells"]
        assert frame.columns[entry["target_index"]] == entry["target"]
        assert json.loads(json.dumps(frame.attrs)) == frame.attrs
        if "sentinel_cells" in entry:
            frame = read_table(data / "messy" / entry["file"], missing=["-200"])
            assert frame.isna().sum().sum() == entry["sentinel_cells"]


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_round_trip(zero_based, path):
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(30, 5)).round(3) * rng.integers(2, size=(30, 5)), np.arange(30) % 3
    dump_svmlight_file(x, y, str(path), zero_based=zero_based, comment="made, for a test")
    frame = read_table(path)
    assert list(frame) == ["label", *range(1 - zero_based, 6 - zero_based)]
    np.testing.assert_allclose(frame, np.column_stack([y, x]), rtol=1e-14)


def test_libsvm_labels_can_be_declared_as_text(read_file):
    frame = read_file("+1 1:2\n-1 2:3\n", kinds={"label": "text"})
    assert frame["label"].tolist() == ["+1", "-1"]


def test_sheet_is_selected_by_name_or_index(read_file, write_workbook):
    write_workbook(first=[["first"], [1.234], [5.678]], second=[["second"], [1.234], [5.678]])
    assert read_file().to_dict("list") == {"first": [1.234, 5.678]}
    assert "second" in read_file.warnings[0]
    for sheet in "second", 1, "1":
        assert list(read_file(sheet=sheet)) == ["second"]
    with pytest.raises(ValueError, match="option sheet"):
        read_file(sheet="third")


def test_cover_sheets_and_hidden_sheets_are_skipped(path, read_file, write_workbook):
    rows = [["a", "b"], *([i, i % 3] for i in range(20))]
    metadata = [["Author", "me"], ["Rows", 20], ["Source", "the shop"]]
    book = write_workbook(old=[["x"], [1], [2]], about=metadata, data=rows, more=rows * 9)
    book["old"].sheet_state = "hidden"
    book.active = 1
    book.save(path)
    assert read_file().attrs["sheet"] == "data"
    for cover in [["Report"], ["Version", 2], ["Rows", 20]], [["Contents"], *enumerate("abc", 1)]:
        write_workbook(cover=cover, data=rows)
        assert read_file().attrs["sheet"] == "data"
    write_workbook(summary=[["rows"], [20]], data=rows)
    assert read_file(kinds={"b": None}).attrs["sheet"] == "data"


def test_first_sheet_with_the_expected_header_is_read_however_short(read_file, write_workbook):
    glossary = [["make", "who built it"], ["fuel", "what it burns"]]
    rows = [["make", "fuel"], ["Saab", "petrol"]]
    write_workbook(glossary=glossary, today=rows, archive=rows + rows[1:] * 99)
    assert read_file(kinds={"make": None, "fuel": None}).attrs["sheet"] == "today"


def test_merged_cells_and_uncomputed_formulas_warn(path, read_file, write_workbook):
    book = write_workbook(data=[["Title"], ["a", "b"], ["x", 1], [None, "=B3+1"], ["y", 5]])
    book.active.merge_cells("A1:B1")
    book.active.merge_cells("A3:A4")
    book.save(path)
    read_file()
    _, merged, formula = read_file.warnings
    assert "merged" in merged and "line 3" in merged and "B4" in formula


@pytest.mark.parametrize("needs_calculation", [True, False])
def test_formula_value_of_zero_warns_only_if_uncalculated(
    path, read_file, write_workbook, needs_calculation
):
    book = write_workbook(data=[["a", "b"], [4, 1], [7, "=A3-7"]])
    book.calculation.fullCalcOnLoad = needs_calculation
    book.save(original := io.BytesIO())
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            xml = source.read(name).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>")
            target.writestr(name, xml.replace(b"<v></v>", b"<v>0</v>"))
    assert read_file()["b"].tolist() == [1, 0]
    assert ["B3" in note for note in read_file.warnings] == [True] * needs_calculation


def test_workbook_cells_keep_their_types(read_file, write_workbook):
    write_workbook(data=[["w", "flag"], [1.125, True], ["2,5", False], [3, None]])
    frame = read_file()
    assert frame["w"].tolist() == [1.125, 2.5, 3] and frame["flag"].tolist() == [True, False, pd.NA]
    write_workbook(data=[["typed", "text", "other"], [1.125, "1.640", "0,5"]])
    assert read_file().iloc[0].tolist() == [1.125, 1640, 0.5]


def test_missing_excel_extra_is_named(table, path, monkeypatch):
    write_xlsx(table, path)
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(ValueError, match="excel extra"):
        read_table(path)


def test_parquet_columns_keep_their_types(path):
    columns = {
        "digits": pd.Categorical(["1", "2"]),
        "flag": [True, False],
        "long": pd.array([2**60 + 1, None], "Int64"),
        "wait": pd.to_timedelta(["90.5s", None]),
    }
    pd.DataFrame(columns, index=["a", "b"]).to_parquet(path)
    assert read_table(path).astype(object).fillna("-").to_dict("list") == {
        "digits": ["1", "2"],
        "flag": [True, False],
        "long": [str(2**60 + 1), "-"],
        "wait": [90.5, "-"],
    }


def test_parquet_indexes_periods_and_nested_types(path):
    months = pd.period_range("2021-01", periods=3, freq="M")
    nested = {"lists": [[1], [], None], "dicts": [{"a": 1}] * 3, "bytes": [b"\xff", b"", None]}
    frame = pd.DataFrame({"month": months, "band": pd.interval_range(0, 3), **nested})
    for index in pd.RangeIndex(5, 11, 2, name="id"), pd.Index(["c", "a", "b"], name="id"):
        frame.set_axis(index).to_parquet(path)
        actual = read_table(path)
        assert actual["id"].tolist() == index.tolist()
        assert actual["month"].tolist() == months.to_timestamp().tolist()
        assert actual.attrs["kinds"][1:5] == ["text"] * 4
    frame.set_axis(months.to_timestamp()).to_parquet(path)
    assert read_table(path)["index"].tolist() == months.to_timestamp().tolist()


def test_legacy_parquet_timestamps_and_binary_strings(path):
    dates = [dt.datetime(1066, 10, 14), dt.datetime(2999, 1, 2, 3)]
    table = pa.table({"at": dates, "city": ["Århus".encode(), b"12"]})
    parquet.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_table(path).to_dict("list") == {"at": dates, "city": ["Århus", "12"]}


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", ["Москва", "Казань"]),
        ("koi8-r", ["Москва", "Казань"]),
        ("cp1250", ["Łódź", "Kraków", "Gdańsk"]),
        ("cp1250", ["Plzeň", "České Budějovice"]),
        ("cp1252", ["München", "Köln", "Düsseldorf"]),
        ("cp1252", ["Malmö", "Århus", "Tromsø"]),
        ("cp1252", ["in £", "in €"]),
        ("cp1252", ["20°C", "5°C"]),
        ("cp1252", ["µg", "mg"]),
        ("cp1252", ["µg", "mg/m³", "µg/m³"]),
        ("cp1253", ["Αθήνα", "Πάτρα"]),
        ("cp874", ["กรุงเทพ", "เชียงใหม่"]),
        ("euc-kr", ["서울", "부산", "인천"]),
        ("mac-roman", ["Zürich", "Genève"]),
        ("gbk", ["北京", "上海", "广州"]),
        ("gb18030", ["深圳市南山区", "王㛃女士", "成都市武侯区"]),
        ("cp932", ["東京", "大阪", "さいたま"]),
        ("iso2022_jp", ["横浜市", "さいたま", "名古屋の支店"]),
    ],
)
@pytest.mark.parametrize("number_count", [1, 20])
def test_legacy_encoding_is_detected_with_a_warning(read_file, encoding, words, number_count, rng):
    frame = pd.DataFrame(rng.random((60, number_count)).round(4)).add_prefix("x")
    actual = read_file(frame.assign(city=np.resize(words, 60)).to_csv(index=False).encode(encoding))
    assert actual["city"].tolist() == np.resize(words, 60).tolist()
    [note] = read_file.warnings
    assert actual.attrs["encoding"] in note and words[0].split()[-1] in note


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
@pytest.mark.parametrize("price_format", ["£{}.50", "{}.50 €"])
@pytest.mark.parametrize("row_count", [1, 3, 200])
def test_currency_sign_is_decoded(read_file, row_count, price_format, encoding):
    text = "item,price\n" + "".join(f"a{i},{price_format.format(i)}\n" for i in range(row_count))
    assert read_file(text.encode(encoding))["price"].tolist() == [i + 0.5 for i in range(row_count)]


@pytest.mark.parametrize("encoding", ["utf8", "UTF_8", "utf-16-le"])
def test_byte_order_mark_is_removed_under_any_codec_name(read_file, encoding):
    assert list(read_file("\ufeffa,b\n1,2\n".encode(encoding), encoding=encoding)) == ["a", "b"]
    assert read_file("\ufeff1 1:2\n".encode(encoding), encoding=encoding)[1].tolist() == [2]


def test_text_options_for_a_parquet_file_cause_a_warning(path, read_file):
    pd.DataFrame({"a": [1, 2]}).to_parquet(path)
    assert len(read_file(skip=1, header=False)) == 2
    assert [note.split()[2] for note in read_file.warnings] == ["header", "skip"]


def test_encoding_option_replaces_detection_and_its_warning(read_file):
    contents = "item,price\na,£1.50\n".encode("cp850")
    read_file(contents)
    assert "specify the encoding" in read_file.warnings[0]
    assert read_file(contents, encoding="cp850")["price"].tolist() == [1.5]
    assert read_file.warnings == []
    with pytest.raises(ValueError, match="name of a Python codec"):
        read_file(encoding="western")


@pytest.mark.slow
def test_reading_imports_neither_jax_nor_scikit_learn(tmp_path):
    (tmp_path / "t").write_text("1 1:2\n")
    code = "import sys, jaxnn; jaxnn.read_table('t'); assert not {'jax','sklearn'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_read_names_does_not_parse_the_cells(path):
    path.write_text("a,a,b\n" + "1,2,3\n" * 20 + "oops,2,3\n")
    assert read_names(path) == ["a", "a.1", "b"]
