"""What calamine does not report about an xlsx sheet: percent formats and uncomputed formulas."""

import re
from xml.etree import ElementTree
from zipfile import ZipFile

_BUILT_IN_PERCENT_FORMATS = {"9", "10"}  # the ids of 0% and 0.00%
_FORMAT_LITERALS = r'"[^"]*"|\\.|_.'  # a % inside these does not scale the number
_FORMULA = rb"<f(?: [^>]*)?(?:/>|>[^<]*</f>)"


def inspect_sheet(archive: ZipFile, sheet_name: str) -> tuple[set[tuple[int, int]], str | None]:
    """Return the row and column number of each percentage, and the first uncomputed formula."""

    def read_attributes(part: str, path: str) -> list[dict[str, str]]:
        elements = ElementTree.fromstring(archive.read(f"xl/{part}")).iterfind(path)
        return [{name.rpartition("}")[2]: value for name, value in e.items()} for e in elements]

    try:
        sheet_ids = {e["name"]: e["id"] for e in read_attributes("workbook.xml", "*/{*}sheet")}
        targets = {e["Id"]: e["Target"] for e in read_attributes("_rels/workbook.xml.rels", "*")}
        sheet_xml = archive.read("xl/" + targets[sheet_ids[sheet_name]].removeprefix("/xl/"))
        formats = read_attributes("styles.xml", "{*}numFmts/*")
        styles = read_attributes("styles.xml", "{*}cellXfs/*")
    except KeyError, ElementTree.ParseError:  # another zip-based format, such as ods or xlsb
        return set(), None
    percent_formats = _BUILT_IN_PERCENT_FORMATS | {
        e["numFmtId"] for e in formats if "%" in re.sub(_FORMAT_LITERALS, "", e["formatCode"])
    }
    style_ids = "|".join(
        str(i) for i, e in enumerate(styles) if e.get("numFmtId") in percent_formats
    )
    cell_pattern = rf'<c(?=[^>]* s="(?:{style_ids})")[^>]* r="([A-Z]+)(\d+)"'.encode()
    positions = {
        (int(row), _get_column_number(letters))
        for letters, row in (re.findall(cell_pattern, sheet_xml) if style_ids else ())
    }
    # Libraries that write formulas store no value or 0, and ask for a calculation on loading.
    is_uncalculated = re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))
    empty_value = rb"(?:<v ?/>|<v>0?</v>)?</c>" if is_uncalculated else rb"(?:<v ?/>|<v></v>)?</c>"
    # A cell of the type "str" is excluded, because an empty string is a computed value.
    pattern = rb'<c(?![^>]* t="str")[^>]* r="(\w+)"[^>]*>' + _FORMULA + empty_value
    uncomputed = re.search(pattern, sheet_xml) if re.search(b"<f[ />]", sheet_xml) else None
    return positions, uncomputed[1].decode() if uncomputed else None


def _get_column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1]))
