"""Small, ambiguous and malformed files are read correctly, or rejected with a remedy."""

from compression import gzip, lzma, zstd

import numpy as np
import pandas as pd
import pytest
from pandas import Timestamp

from jaxnn import read_table
from jaxnn.files import limits
from jaxnn.files.tables import read_blocks
from jaxnn.schema.errors import OptionError
from jaxnn.schema.type_inference import ColumnProfile


def get_cells(frame):
    return {name: [None if pd.isna(cell) else cell for cell in frame[name]] for name in frame}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,2,3\n4,5,6", {0: [1, 4], 1: [2, 5], 2: [3, 6]}),
        ("1.5,a\n", {0: [1.5], 1: ["a"]}),
        ("1,5;2,5\n3,5;4\n", {0: [1.5, 3.5], 1: [2.5, 4]}),
        ("1,5 2,5\n3,5 4,5\n", {0: [1.5, 3.5], 1: [2.5, 4.5]}),
        ("1,2\n3,4\n", {0: [1, 3], 1: [2, 4]}),
        ("x\n1,5\n2\n", {"x": [1.5, 2]}),
        ('x\n1\n""\n\n2\n', {"x": [1, None, 2]}),
        ("full name\nAl Roe\nBo Poe\n", {"full name": ["Al Roe", "Bo Poe"]}),
        ("day\n5 Jan 2024\n", {"day": [Timestamp("2024-01-05")]}),
        ("a  b\nx  1\ny  2\n", {"a": ["x", "y"], "b": [1, 2]}),
        ("a b\nx 1\ny 2\n", {"a": ["x", "y"], "b": [1, 2]}),
        ("a,b\nx,None\ny,null\n", {"a": ["x", "y"], "b": ["None", "null"]}),
        ("x,u\nx,v\ny,u\n", {0: ["x", "x", "y"], 1: ["u", "v", "u"]}),
        ("a,b\nTrue,NULL\nFalse,1\n", {"a": ["True", "False"], "b": [None, 1]}),
        ("id,tags\n1,a|b|c\n2,d|e|f\n", {"id": [1, 2], "tags": ["a|b|c", "d|e|f"]}),
        ("a,a,,a.1\n1,2,3,4\n", {"a": [1], "a.2": [2], "Unnamed: 2": [3], "a.1": [4]}),
        (",a\n0,5\n1,6\n", {"Unnamed: 0": [0, 1], "a": [5, 6]}),
        ('"a\nb",c\n1,2\n', {"a\nb": [1], "c": [2]}),
        ("a,b,c\n1,2,3\n4\n", {"a": [1, 4], "b": [2, None], "c": [3, None]}),
        ("a,b\n1,\n2,\n", {"a": [1, 2], "b": [None, None]}),
        ("a,b\n?,?\n1,2\n", {"a": [None, 1], "b": [None, 2]}),
        ("land,2019,2020\nx,5,6\ny,7,9\n", {"land": ["x", "y"], "2019": [5, 7], "2020": [6, 9]}),
        ("0,1\n.5,.25\n1.5,2.5\n", {"0": [0.5, 1.5], "1": [0.25, 2.5]}),
        ("# made today\n# by me\nx,y\n1,2\n", {"x": [1], "y": [2]}),
        ("a,b\n0x1F,1e3\n0x20,-inf\n", {"a": ["0x1F", "0x20"], "b": [1000, -np.inf]}),
        ("a,b\n9007199254740993,1\n2,1\n", {"a": ["9007199254740993", "2"], "b": [1, 1]}),
        ('a,b\n"$1,200.50",5%\n-$3,7.5%\n', {"a": [1200.5, -3], "b": [5, 7.5]}),
        ('a,b\n"1,234",1.234\n', {"a": [1234], "b": [1.234]}),
        ("a;b\n1.234;0,5\n", {"a": [1234], "b": [0.5]}),
        ("a;b\n1.234;0.5\n", {"a": [1.234], "b": [0.5]}),
        (
            "a,b\n01/02/2024,13/02/2024\n",
            {"a": [Timestamp("2024-02-01")], "b": [Timestamp("2024-02-13")]},
        ),
        (
            "a\n1/13/24 12:30 AM\n1/2/24 1:05 pm\n",
            {"a": [Timestamp("2024-1-13 0:30"), Timestamp("2024-1-2 13:05")]},
        ),
        ("a\n2024-01-02T03:04:05.5+01:00\n", {"a": [Timestamp("2024-01-02 02:04:05.5")]}),
        ("a,b\n18.00.00,1.2.3\n", {"a": ["18.00.00"], "b": ["1.2.3"]}),
        ('a,b\n5" disk,1\n"x" ,2\n', {"a": ['5" disk', "x"], "b": [1, 2]}),
    ],
)
def test_small_file_is_read_correctly(read_file, text, expected):
    assert get_cells(read_file(text)) == expected


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("a;b\n1,234;x\n", "line 2 .*'1,234'", {"decimal": ","}, [1.234]),
        ("a;b\n1.234;x\n", "line 2 .*'1.234'", {"decimal": ","}, [1234]),
        (
            "a\n01/02/2024\n",
            "line 2 .*'01/02/2024'",
            {"day_first": False},
            [Timestamp("2024-01-02")],
        ),
        ("a\n1\n\nlost\n2\n", "line 4 .*'lost'", {"missing": ["lost"]}, [1, None, 2]),
        ("a\n1\nmore\n", "line 3 .*'more'", {"kinds": {"a": "text"}}, ["1", "more"]),
        ("a\n23/06/25\n", "line 2 .*'23/06/25'", {"day_first": True}, [Timestamp("2025-06-23")]),
        (
            "a\n23/06/25\n",
            "line 2 .*'23/06/25'",
            {"date_format": "%y/%m/%d"},
            [Timestamp("2023-06-25")],
        ),
        (
            "a\n19-12-31 23:30\n",
            "line 2",
            {"date_format": "%y-%m-%d"},
            [Timestamp("2019-12-31 23:30")],
        ),
        ("a,7\n1,2\n3,4\n", "line 1 may be a header", {"header": True}, [1, 3]),
    ],
)
def test_error_names_the_option_that_resolves_it(read_file, text, message, options, expected):
    with pytest.raises(
        ValueError, match=rf"table\.csv: {message}.*\n.*option {next(iter(options))}"
    ):
        read_file(text)
    assert get_cells(read_file(text, **options))["a"] == expected


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"\n \n", "no rows"),
        (b"a,b\n", "no rows"),
        (np.random.default_rng(0).bytes(5000), "not text|binary"),
        (bytes(5000), "not text|binary"),
        (b'[{"a": 1}]', "JSON"),
        (b"PK\x03\x04 cut short", "workbook"),
        (b"PAR1\x15 cut short", "Parquet"),
        (gzip.compress(b"a,b\n1,2\n" * 99, mtime=0)[:-12], "ended"),
        (lzma.compress(b"a,b\n1,2\n" * 99)[:30] + bytes(30), "orrupt"),
        (zstd.compress(b"a,b\n1,2\n" * 99)[:-3], "ended"),
        (b'a,b\n1,"x\n2,y\n3,z\n', "line 2 has a quote"),
        (b"a,b\n1,2,3\n4,5,6\n", "line 2 has 3 fields"),
        (b'a,b\n1,"x\ny"\n\n2,u,v\n', "line 5 has 3 fields"),
        (b"1  2  3\n4  5  6\n7     9\n", "line 3 has 2 fields"),
        (b"a\n2024-01-01\n2024-02-30\n", "line 3 has '2024-02-30'"),
        (b"1 1:2\n0 2:1\n1 2:x\n", "line 3"),
        (b"1 1:2 1:3\n", "index twice"),
        (b"1 999999999:1\n", "limit"),
        (b"1," * 60_000, "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_are_short_and_name_the_file(read_file, contents, message):
    with pytest.raises(ValueError, match=message) as caught:
        read_file(contents)
    assert "table.csv: " in str(caught.value)
    assert str(caught.value).count("\n") <= 1


def test_size_limits_are_enforced(read_file, monkeypatch, path):
    monkeypatch.setattr(limits, "MAX_UNCHECKED_SIZE", 1 << 20)
    with pytest.raises(ValueError, match="compression ratio"):
        read_file(gzip.compress(b"1,2\n" * (1 << 20)))
    monkeypatch.setattr(limits, "MAX_CELL_COUNT", 10)
    with pytest.raises(ValueError, match="10 cells"):
        read_file("1,2\n" * 6)
    assert sum(map(len, read_blocks(path))) == 6


@pytest.mark.parametrize("file_format", ["parquet", "libsvm"])
def test_known_row_count_is_checked_before_profiling(read_file, monkeypatch, path, file_format):
    if file_format == "parquet":
        pd.DataFrame({"a": range(100), "b": range(100)}).to_parquet(path)
    else:
        path.write_text("1 1:2\n" * 100)
    monkeypatch.setattr(limits, "BLOCK_SIZE", 160)
    monkeypatch.setattr(limits, "MAX_CELL_COUNT", 199)
    profiled_blocks = []
    monkeypatch.setattr(ColumnProfile, "add", lambda _, cells, lines: profiled_blocks.append(lines))
    with pytest.raises(ValueError, match="199 cells"):
        read_file()
    assert not profiled_blocks


def test_failed_read_raises_os_error_with_the_path(read_file, path):
    wrong_checksum = gzip.compress(b"a,b\n1,2\n")[:-8] + bytes(8)
    with pytest.raises(OSError, match=r"table\.csv: CRC check failed"):
        read_file(wrong_checksum)
    with pytest.raises(NotADirectoryError, match=r"table\.csv"):
        read_table(path / "part.csv")


@pytest.fixture
def read_with_last_line(read_file, monkeypatch):
    """Read a file whose last line is beyond every sample, in the last of several blocks."""
    monkeypatch.setattr(limits, "BLOCK_SIZE", 20_000)
    start = "a,b\n" + "".join(f"{i},x\n" for i in range(20_000))
    return lambda line: read_file(start.encode() + line)


@pytest.mark.parametrize(
    ("line", "first", "last"),
    [
        (b"1.5,x", 0, [1.5, "x"]),
        (b"007,x", "0", ["007", "x"]),
        (b'"1,5",x', 0, [1.5, "x"]),
        (b"12345678901234567890123,x", "0", ["12345678901234567890123", "x"]),
        ("1,é".encode(), 0, [1, "é"]),
    ],
)
def test_last_line_affects_type_inference(read_with_last_line, line, first, last):
    frame = read_with_last_line(line)
    assert (len(frame), frame["a"][0], list(frame.iloc[-1])) == (20_001, first, last)


@pytest.mark.parametrize("block_size", [1000, 1400, 1401])
def test_numbers_keep_their_text_if_a_later_cell_makes_the_column_text(
    read_file, monkeypatch, block_size
):
    monkeypatch.setattr(limits, "BLOCK_SIZE", block_size)
    cells = ["1.50"] * 403 + ["01.5"]
    assert read_file("a,b\n" + "".join(f"{cell},x\n" for cell in cells))["a"].tolist() == cells


@pytest.mark.parametrize("line", [b"oops,x", b"1,x,y", b'1,"x'])
def test_error_in_last_block_has_its_line_number(read_with_last_line, line):
    with pytest.raises(ValueError, match="line 20002 "):
        read_with_last_line(line)


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        ("code,day,x\n12,01/02/2024,\n", {}),
        ("X;Code;Day\n;12;2024-02-01\n", {}),
        ("12,01/02/2024,\n", {}),
        ("12,01/02/2024,,no\n", {"y": ["no"]}),
        ("id,code,day,x\nNA,12,01/02/2024,-9\n", {"id": ["NA"]}),
    ],
)
def test_like_applies_earlier_names_and_kinds(read_file, text, changes):
    first = read_file("code,day,x,y\n007,13/02/2024,1.5,yes\n", missing=["-9"])
    frame = read_file(text, like={**first.attrs, "target": "y"})
    assert get_cells(frame) == {
        "code": ["12"],
        "day": [Timestamp("2024-02-01")],
        "x": [None],
        **changes,
    }
    assert frame["x"].dtype == float


def test_like_matches_unnamed_columns_by_position(read_file):
    like = {**read_file("1,007,2.5\n0,12,3.5\n").attrs, "target": 0}
    assert get_cells(read_file("12,4\n", like=like)) == {1: ["12"], 2: [4]}
    with pytest.raises(ValueError, match="2 are needed"):
        read_file("12\n", like=like)
    like = read_file("1 1:2 3:4\n").attrs
    assert get_cells(read_file("0 2:5\n", like=like)) == {"label": [0], 1: [0], 2: [5], 3: [0]}
    assert get_cells(read_file("0\n", like=like)) == {"label": [0], 1: [0], 2: [0], 3: [0]}


def test_missing_literal_of_numbers_stays_text_in_a_block_of_its_own(read_file, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_SIZE", 1000)
    cells = ["red", "blue"] * 100 + ["NULL"] * 500
    assert read_file("a,b\n" + "".join(f"{cell},1\n" for cell in cells))["a"].tolist() == cells


def test_declared_kinds_override_inference(read_file):
    frame = read_file("007,1,,1.50\n", kinds={0: "number", "1": "text", 2: "date", 3: "raw"})
    assert get_cells(frame) == {0: [7], 1: ["1"], 2: [None], 3: ["1.50"]}
    assert frame[2].dtype == "datetime64[us]"
    with pytest.raises(ValueError, match="did you mean 'price'"):
        read_file("price\n1\n", kinds={"prize": "text"})


def test_option_error_formats_option_names_but_not_cells(read_file):
    with pytest.raises(OptionError) as caught:
        read_file("a\n1\n2\n{skip}\n")
    problem, remedy = caught.value.format_message("--{}".format).splitlines()
    assert "'{skip}'" in problem and "--missing" in remedy and "--kinds" in remedy


@pytest.mark.parametrize("repeat_count", [1, 50])
@pytest.mark.parametrize(
    ("cells", "options", "expected", "warning"),
    [
        (["12 kg", "3.5kg", "7"], {"kinds": {"a": "number"}}, [12, 3.5, 7], None),
        (["5 m", "12 m"], {"kinds": {"a": "number"}}, [5, 12], None),
        (["-3 °C", "21 °C"], {"kinds": {"a": "number"}}, [-3, 21], None),
        (["True", "NA", "FALSE"], {"kinds": {"a": "number"}}, [1, None, 0], None),
        (["-200", "3", "-200.0"], {"missing": -200}, [None, 3, None], None),
        (["#DIV/0!", "1", "-", "#WERT!"], {}, [None, 1, None, None], None),
        (["x", "#REF!", "-"], {}, ["x", None, "-"], None),
        (["1.5", "*****", "2"], {}, [1.5, None, 2], "reads '*****' on line 3 as missing"),
        (["-9", "3"], {"missing": {-9}}, [None, 3], None),
        (["007", "7", "n.k."], {}, ["007", "7", "n.k."], None),
        (["$5", "€5", "free"], {}, ["$5", "€5", "free"], "it mixes $ and €"),
        (['"10,000,000,000,000,000,000"', "2"], {}, [1e19, 2], "rounded to floats"),
        (["1", "2"], {"sheet": "data"}, [1, 2], "option sheet does not apply"),
        (["1", "2"], {"date_format": "%Y%Y"}, [1, 2], "no column has dates"),
        (["4", "??", "2"], {}, [4, None, 2], "as missing"),
        (["*", "***"], {}, ["*", "***"], None),
        (["401.1", "041.10", "401.10"], {}, ["401.1", "041.10", "401.10"], "starts with a zero"),
        (["05.5", "12.0"], {"kinds": {"a": "number"}}, [5.5, 12], None),
        (["45:10", "1:02:03"], {}, ["45:10", "1:02:03"], "hours or with minutes"),
        (["45:10", "1:02:03"], {"date_format": "%M:%S"}, [2710, 3723], None),
        (["18:30", "6:00:30"], {"kinds": {"a": "time"}}, [66600, 21630], None),
        (["Oslo", "Bern", "OSLO"], {}, ["Oslo", "Bern", "OSLO"], "both 'Oslo' and 'OSLO'"),
        (
            ["20240131", "19991201"],
            {"date_format": "%Y%m%d"},
            [Timestamp("2024-01-31"), Timestamp("1999-12-01")],
            None,
        ),
        (["2024131", "7"], {"date_format": "%Y%m%d"}, [2024131, 7], "no column has dates"),
        (["2024-01-02"], {"date_format": "%Y-%d-%m"}, [Timestamp("2024-02-01")], None),
        (["25.06.23"], {}, [Timestamp("2023-06-25")], "with the day first"),
        (["25/06/23", "25/06/99"], {}, [Timestamp("2023-06-25"), Timestamp("1999-06-25")], None),
        (
            ["45292", "45292.75"],
            {"kinds": {"a": "date"}},
            [Timestamp("2024-01-01"), Timestamp("2024-01-01 18:00")],
            "Excel serial dates",
        ),
    ],
)
def test_column_is_read_the_same_at_any_length(
    read_file, cells, options, expected, warning, repeat_count
):
    text = "a,b\n" + "".join(f"{cell},1\n" for cell in cells * repeat_count)
    assert get_cells(read_file(text, **options))["a"] == expected * repeat_count
    assert [warning in note for note in read_file.warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["12 kg", "500 g"], {"kinds": {"a": "number"}}),
        (["01/13/2024", "13/01/2024"], {"date_format": "%m/%d/%Y"}),
        (["45292", "20240101"], {"kinds": {"a": "date"}}),
    ],
)
def test_cell_that_contradicts_an_option_is_an_error(read_file, cells, options):
    with pytest.raises(OptionError, match=f"line 3 has '{cells[1]}'"):
        read_file("a,b\n" + "".join(f"{cell},1\n" for cell in cells), **options)


def test_serial_numbers_under_a_date_name_warn_until_declared(read_file):
    text = "order_date,salary\n45292,45000\n45300,52000\n"
    assert read_file(text)["order_date"].tolist() == [45292, 45300]
    [note] = read_file.warnings
    assert "'order_date'" in note and "Excel serial date" in note
    read_file(text, kinds={"order_date": "number"})
    assert not read_file.warnings


@pytest.mark.parametrize("date_format", ["%d/%m", "yy/mm/dd", ""])
def test_date_format_without_a_year_is_rejected(read_file, date_format):
    with pytest.raises(OptionError, match="option date_format"):
        read_file("a,b\n25/06,1\n", date_format=date_format)


@pytest.mark.parametrize(
    "options",
    [
        {"header": 0},
        {"day_first": "no"},
        {"skip": "1"},
        {"skip": -1},
        {"delimiter": ";;"},
        {"delimiter": 9},
        {"encoding": "hex"},
        {"encoding": 1252},
        {"date_format": ["%Y"]},
        {"kinds": {"a": ["text"]}},
        {"decimal": "comma"},
        {"missing": {"a": ["x"]}},
        {"kinds": ["text"]},
        {"kinds": {"a": "float"}},
        {"like": pd.DataFrame({"a": [1]})},
    ],
    ids=str,
)
def test_invalid_option_is_rejected_by_name(read_file, options):
    with pytest.raises(OptionError, match=f"Set the option {next(iter(options))} to"):
        read_file("a,b\nx,y\n", **options)


def test_invalid_kind_is_named_among_many_columns(read_file):
    kinds = dict.fromkeys("abcdefgh", "text") | {"z": "float"}
    with pytest.raises(OptionError, match="invalid kind 'float'"):
        read_file("a,b\nx,y\n", kinds=kinds)


def test_unsupported_delimiter_in_a_sep_line_is_rejected(read_file):
    with pytest.raises(OptionError, match="invalid delimiter '§'"):
        read_file("sep=§\na§b\n1§2\n", encoding="utf-8")


@pytest.mark.parametrize("zero_count", [1, 40])
def test_leading_placeholders_do_not_hide_a_date_format(read_file, zero_count):
    with pytest.raises(OptionError, match="line 2 has '0' in column 'a', which holds dates"):
        read_file("a,b\n" + "0,1\n" * zero_count + "20240131,1\n" * 100, date_format="%Y%m%d")


def test_like_keeps_the_date_format(read_file):
    like = read_file("a,b\n23/06/25,1\n", date_format="%y/%m/%d").attrs
    assert read_file("a,b\n01/02/03,1\n", like=like)["a"][0] == Timestamp("2001-02-03")


def test_integer_text_can_have_a_fractional_value(path, read_file, write_workbook):
    book = write_workbook(data=[["rate"], [0.5]])
    book.active["A2"].number_format = "0%"
    book.save(path)
    like = read_file().attrs
    assert read_file("rate\n86%\n14%\n", like=like)["rate"].tolist() == [0.86, 0.14]
    pd.DataFrame({"t": pd.to_timedelta([1.5, 0.25], "s")}).to_parquet(path)
    assert read_file(kinds={"t": "number"})["t"].tolist() == [1.5, 0.25]
