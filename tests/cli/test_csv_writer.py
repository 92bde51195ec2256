import csv
import io

from jaxnn.cli.csv_writer import format_csv_rows


def test_formulas_are_escaped_and_other_cells_round_trip():
    formulas = ["=A1", "+a", "-1+1", "@x", "\tx", "\rx", " =1"]
    cells = [*formulas, "-1.5e3", 'a"\r=1', "é;=1"]
    data, escaped_names = format_csv_rows({"text": cells, "number": [-0.25] * 10})
    expected = [["'" * (cell in formulas) + cell, "-0.25"] for cell in cells]
    assert list(csv.reader(io.StringIO(data.decode(), newline=""))) == expected
    assert escaped_names == {"text"}
