import warnings

import openpyxl
import pytest

from jaxnn import read_table
from jaxnn.schema.errors import TableWarning


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.csv"


@pytest.fixture
def read_file(path):
    """Write `contents` to `path` unless it is None, read it, and record the warning's notes."""

    def read_file(contents=None, **options):
        if contents is not None:
            path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", TableWarning)
            frame = read_table(path, **options)
        read_file.warnings = [note for warning in caught for note in warning.message.args]
        return frame

    return read_file


@pytest.fixture
def write_workbook(path):
    def write_workbook(**rows_by_sheet):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in rows_by_sheet.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(path)
        return book

    return write_workbook
