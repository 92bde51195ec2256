"""Every line of a file is data, is the header, or is reported in a warning."""

import pandas as pd
import pytest

from jaxnn import read_table
from jaxnn.files import limits
from jaxnn.files.tables import read_blocks
from jaxnn.schema.errors import TableWarning

HEADER = "shop;sold;year\n"
BODY = "".join(f"s{i};{i},25;{2000 + i}\n" for i in range(1, 9))


@pytest.mark.parametrize(
    "footer",
    ["Summe;38,00;", "合计;38;16036", "Total;38;2004,5", "all;38;\nmean;4,75;\nSource: us"],
)
@pytest.mark.parametrize("block_size", [limits.BLOCK_SIZE, 25, 55, 60])
def test_labelled_totals_are_skipped_with_a_warning(
    path, read_file, footer, block_size, monkeypatch
):
    monkeypatch.setattr(limits, "BLOCK_SIZE", block_size)
    frames = [read_file(HEADER + BODY + footer)]
    with pytest.warns(TableWarning, match="Line 10 is skipped as a row of totals"):
        frames.append(pd.concat(read_blocks(path)))
    for frame in frames:
        assert frame["sold"].sum() == 38 and frame["year"].tolist() == list(range(2001, 2009))
    assert len(read_file(kinds={"sold": "text"})) == 8


@pytest.mark.parametrize(
    ("footer", "evidence"),
    [
        ("Total;39,5;2009", "the label of a summary row"),
        (";38,0;", "the sum of a column"),
        ("s9;38;2009", "the sum of a column"),
    ],
)
def test_label_or_sum_alone_is_kept_with_a_warning(read_file, footer, evidence):
    assert len(read_file(HEADER + BODY + footer)) == 9
    assert read_file.warnings == [f"line 10 is read as data, though it has {evidence}"]


def test_unlabelled_rows_are_never_dropped(read_file, rng):
    for _ in range(60):
        values = rng.integers(rng.choice([-3, 0]), 4, (rng.integers(3, 12), 2))
        values[-1] = values[:-1].sum(axis=0)
        text = "".join(f"r{i},{a},{b}\n" for i, (a, b) in enumerate(values))
        assert read_file("name,a,b\n" + text)[["a", "b"]].to_numpy().tolist() == values.tolist()


@pytest.mark.parametrize(
    "subheaders",
    [
        [";€;"],
        ["text;EUR;a"],
        [";[t];[a]"],
        ["-;-;-"],
        ["Which shop?;How much did you sell?;In which year?", "{qid1};{qid2};{qid3}"],
    ],
)
def test_rows_below_the_names_are_skipped_with_a_warning(read_file, subheaders):
    frame = read_file(HEADER + "\n".join(subheaders) + "\n" + BODY)
    assert list(frame) == ["shop", "sold", "year"] and frame["sold"].sum() == 38
    assert [note.partition(":")[0] for note in read_file.warnings] == [
        f"line {2 + index} is skipped as part of the header" for index in range(len(subheaders))
    ]


@pytest.mark.parametrize("row", ["s0;lost;lost", "s0;<5;<1", "new;<5;<1", "s0;unknown;pending"])
def test_first_row_that_resembles_data_is_not_skipped(read_file, row):
    with pytest.raises(ValueError, match="line 2 has"):
        read_file(f"{HEADER}{row}\n{BODY}")


def test_missing_option_makes_a_skipped_row_data(read_file):
    text = f"{HEADER}Outlet;tbd;none\n{BODY}"
    assert len(read_file(text)) == 8 and "line 2" in read_file.warnings[0]
    assert len(read_file(text, missing=["tbd", "none"])) == 9 and not read_file.warnings


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (
            "id,North,,South,\n,in,out,in,out",
            ["id", "North in", "North out", "South in", "South out"],
        ),
        ("id,a,a,b,b\n,x,y,x,y", ["id", "a x", "a y", "b x", "b y"]),
        (
            "id,Rank,,,Age\n,tea,milk,juice,years",
            ["id", "Rank tea", "Rank milk", "Rank juice", "Age years"],
        ),
    ],
)
def test_two_level_header_is_joined(read_file, header, expected):
    body = "".join(f"\n{i}7,{i},2,3,4.5" for i in range(1, 9))
    frame = read_file(header + body)
    assert list(frame) == expected and len(frame) == 8 and not read_file.warnings
    assert list(read_file(like=frame.attrs)) == expected


@pytest.mark.parametrize("row_count", [5, 30_000])
def test_repeated_header_is_skipped_with_a_warning(read_file, row_count, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_SIZE", 50_000)
    part = "n,mass\n,kg\n" + "".join(f"{i},{i % 7}.5\n" for i in range(row_count))
    frame = read_file(part * 2)
    assert frame["n"].tolist() == [*range(row_count)] * 2
    assert f"repeat the header are skipped, first on line {row_count + 3}" in read_file.warnings[1]


@pytest.mark.parametrize("header", ["0,1,2,day\n", ""])
def test_header_detection_applies_the_date_format(read_file, header):
    body = "".join(f"x,{i}.5,0.25,70/01/{i + 1:02}\n" for i in range(9))
    frame = read_file(header + body, date_format="%y/%m/%d")
    assert len(frame) == 9 and frame.attrs["header"] == bool(header)
    assert frame.iloc[4, 3] == pd.Timestamp("1970-01-05")


def test_footer_may_fill_the_last_block(read_file, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_SIZE", len(BODY) - 1)
    footer = "Total;38;\nmean;4,75;\nSource: us;;\nDraft;;\n"
    assert len(read_file(HEADER + BODY + footer, kinds={"shop": "text"})) == 8


def test_data_row_equal_to_a_numeric_header_is_kept(read_file):
    assert len(read_file("0,1\n3,4\n0,1\n", header=True)) == 2


def test_comma_padding_from_a_spreadsheet_is_removed(read_file):
    frame = read_file("site;a;b,,\nx;1,5;2,5\ny;3;4,,\nz;5,5;6,\n")
    assert frame.to_dict("list") == {"site": list("xyz"), "a": [1.5, 3, 5.5], "b": [2.5, 4, 6]}


def test_unnamed_last_column_is_kept_if_any_row_fills_it(read_file):
    rows = "".join(f"{i},x,\n" for i in range(300))
    assert list(read_file(f"a,b,\n{rows}")) == ["a", "b"]
    assert read_file(f"a,b,\n{rows}7,y,flag\n")["Unnamed: 2"].dropna().tolist() == ["flag"]


def test_one_warning_at_the_callers_line_has_every_skipped_line(path):
    path.write_text("Report\na,b,c\n007,5%,1\n,,\n8,6%\n")
    with pytest.warns(TableWarning) as caught:
        notes = read_table(path).attrs["notes"]
    assert len(caught) == 1 and caught[0].filename == __file__
    assert list(caught[0].message.args) == notes[:3]
    for expected, note in zip(["'Report'", "line 4", "line 5", "'007'", "%"], notes, strict=True):
        assert expected in note


def test_clean_file_gives_no_warning(read_file, rng):
    frame = pd.DataFrame(
        {
            "zip": rng.choice(["02134", "90210"], 500),
            "price": [f"${n}.50" for n in rng.integers(99, size=500)],
            "at": "18:30",
            "day": pd.date_range("2024-01-01", periods=500),
            "member": rng.choice(["yes", "No", "YES"], 500),
        }
    )
    assert len(read_file(frame.to_csv(index=False))) == 500 and not read_file.warnings
