"""The code in the README, the docs and the notebooks runs, and prints what the pages show.

The fenced blocks of a page run in order, in one directory and one Python process:

- A `python` or `sh` block is executed. Blocks in other languages, such as `py`, are not.
- A `python` block with a title is written to the file of that name, and a `diff` block edits one.
- A `text` block with the title "Output" holds what the preceding block prints.
- An image in `figures/` shows the figure that the preceding block draws.

With JAXNN_UPDATE_DOCS=1, which `make outputs` sets, the outputs and figures of the pages and the
notebooks are rewritten.
"""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
UPDATE = bool(os.environ.get("JAXNN_UPDATE_DOCS"))

# The paths in JAXNN_DATA that a page tells its reader to download.
DOWNLOADS = {"research.md": "gas", "spreadsheet.md": "messy/ENB2012_data.xlsx"}

BLOCK = re.compile(
    r'^```(?P<language>python|sh|diff)(?: title="(?P<filename>\S+)")?\n(?P<code>.*?)^```\n'
    r'(?:\n```text title="Output"\n(?P<output>.*?)^```\n)?'
    r"(?:\n!\[[^]]*\]\((?P<figure>figures/\S+)\))?",
    re.MULTILINE | re.DOTALL,
)
OPTIONAL_IMPORT = re.compile(r"^(?:import|from) (equinox|flax|torch|triton)\b", re.MULTILINE)
NUMBER = re.compile(r"[-+]?\d[\d.]*(e[-+]?\d+)?")
OUTPUT_SEPARATOR = "<end of block>\n"

SCRIPT_HEADER = """
import pathlib, subprocess

def _run_shell(code, shows_output):
    status = subprocess.run(["sh", "-ec", code], check=not shows_output).returncode
    if status:
        print(f"[exit status {status}]")

def _replace_in_file(filename, old, new):
    text = pathlib.Path(filename).read_text()
    assert text.count(old) == 1, f"The diff does not match {filename}."
    pathlib.Path(filename).write_text(text.replace(old, new))

def _save_figure(path):
    import matplotlib.pyplot as plt
    assert plt.get_fignums(), f"No figure was drawn for {path}."
    plt.savefig(path, dpi=110, bbox_inches="tight")
    plt.close("all")
"""


def translate_block(block):
    """Return the Python statements that do what `block` asks of the reader."""
    language, filename, code = block.group("language", "filename", "code")
    if language == "sh":
        return f"_run_shell({code!r}, {block['output'] is not None})"
    if language == "diff":
        lines = code.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] != "+")
        new = "".join(line[1:] for line in lines if line[0] != "-")
        return f"_replace_in_file({filename!r}, {old!r}, {new!r})"
    return f"pathlib.Path({filename!r}).write_text({code!r})" if filename else code


def run_blocks(blocks, figure_root):
    """Run `blocks` in the current directory, and return what each one prints."""
    statements = [SCRIPT_HEADER]
    for block in blocks:
        statements.append(translate_block(block))
        if block["figure"]:
            figure_path = figure_root / block["figure"]
            figure_path.parent.mkdir(exist_ok=True)
            statements.append(f"_save_figure({str(figure_path)!r})")
        statements.append(f"print({OUTPUT_SEPARATOR!r}, end='')")
    Path("page.py").write_text("\n".join(statements))
    command = [sys.executable, "-u", "page.py"]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.returncode == 0, process.stdout
    with_relative_paths = process.stdout.replace(f"{Path.cwd()}{os.sep}", "")
    return with_relative_paths.split(OUTPUT_SEPARATOR)[:-1]


def mask_numbers(output):
    """Return the tokens of `output` without its numbers, whose digits depend on the processor."""
    return re.findall(r"\w+|\S", NUMBER.sub("#", output))


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_code_blocks_run_and_print_shown_output(page, request, monkeypatch):
    text = page.read_text()
    blocks = list(BLOCK.finditer(text))
    for module_name in OPTIONAL_IMPORT.findall("".join(block["code"] for block in blocks)):
        if not find_spec(module_name):
            pytest.skip(f"{module_name} is not installed")
    if page.name in DOWNLOADS:
        download = request.getfixturevalue("data") / DOWNLOADS[page.name]
        Path(download.name).symlink_to(download)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("CI", raising=False)  # with it, a tutorial's pytest prints longer summaries

    outputs = run_blocks(blocks, figure_root=page.parent if UPDATE else Path.cwd())

    # In reverse, so that a replacement does not shift the offsets of the remaining blocks.
    for block, output in reversed(list(zip(blocks, outputs, strict=True))):
        if block["output"] is None:
            continue
        if UPDATE:
            text = text[: block.start("output")] + output + text[block.end("output") :]
            page.write_text(text)
        else:
            assert mask_numbers(output) == mask_numbers(block["output"]), output


def test_derivation_quotes_current_source():
    quoted = re.findall(r"```py\n(.*?)```", (ROOT / "docs/backprop.md").read_text(), re.DOTALL)
    source = {
        line.split("  # ")[0].strip()
        for path in ROOT.glob("jaxnn/core/**/*.py")
        for line in path.read_text().splitlines()
    }
    lines = {line.split("  # ")[0].strip() for block in quoted for line in block.splitlines()}
    assert len(lines) > 10 and lines <= source


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("docs/notebooks/*.ipynb")), ids=lambda path: path.stem
)
def test_notebook_has_saved_outputs_and_runs(path, request, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)  # the kernel's default saves figures inline
    monkeypatch.setenv("TQDM_DISABLE", "1")  # a cleared progress bar would be saved as blank output
    notebook = nbformat.read(path, 4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    if "gas" in path.name:
        request.getfixturevalue("data")
    options = {"timeout": 600, "record_timing": False, "coalesce_streams": True}
    nbclient.NotebookClient(notebook, **options).execute()
    if UPDATE:
        nbformat.write(notebook, path)
