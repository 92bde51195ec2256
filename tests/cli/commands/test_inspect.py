import pandas as pd


def test_inspect_counts_cells_and_passes_flags_to_the_reader(cli, tmp_path):
    path = tmp_path / "table.txt"
    path.write_text("Title\na;when;c\n1,5;01/02/2024;x\n-9;03/02/2024;?\n")
    result = cli("inspect", path, "--json", "--missing", "-9", "--day-first")
    document = result.json()
    assert (document["rows"], document["missing_cells"]) == (2, 2)
    columns = [
        (column["name"], column["kind"], column["missing"]) for column in document["columns"]
    ]
    assert columns == [("a", "number", 1), ("when", "date", 0), ("c", "text", 1)]
    assert result.err.count("skipped as a title") == 1 and document["notes"]
    assert "2024-01-02 to 2024-03-02" in cli("inspect", path, "--no-day-first").out
    assert "--day-first" in cli("inspect", path).err


def test_date_format_flag_reaches_the_reader(cli, write_csv):
    path = write_csv(pd.DataFrame({"when": ["24/01/02", "24/03/04"], "size": [1, 2]}))
    assert "2024-01-02 to 2024-03-04" in cli("inspect", path, "--date-format", "%y/%m/%d").out


def test_error_keeps_cell_text_that_resembles_an_option_name(cli, write_csv):
    path = write_csv(pd.DataFrame({"size": ["1", "the option header", "3"]}))
    error = cli("inspect", path, "--kinds", "size=number").err
    assert "'the option header'" in error and "--missing" in error


def test_missing_value_sentinel_gets_a_note(cli, write_csv):
    path = write_csv(pd.DataFrame({"a": [*range(20), -999, -999, -999], "b": range(-9, 14)}))
    assert "-999 is the only negative value in 'a';" in cli("inspect", path).err
    assert not cli("inspect", path, "--missing", "-999").err
