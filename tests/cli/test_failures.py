"""Invalid arguments, interruptions and failed writes: each is explained and destroys nothing."""

import errno
import io
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jaxnn
from jaxnn.cli import main
from jaxnn.cli.commands import predict
from jaxnn.cli.signals import raise_on_termination
from jaxnn.evaluation.result import Evaluation


@pytest.fixture
def working_directory(tmp_path, monkeypatch, shops_path, classifier):
    """Change to a directory with the data file `d.csv` and the model file `m`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shutil.copy(shops_path, "d.csv")
    shutil.copy(classifier.model_path, "m")
    return tmp_path


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: COMMAND"),
        ("predcit m d.csv", "maybe you meant 'predict'"),
        ("fit d.csv --target price --loss poison -o m", "maybe you meant 'poisson'"),
        ("fit d.csv -o m", "required: --target"),
        ("fit d.csv --target grade -o m --seed -1", "an integer from 0"),
        ("fit d.csv --target Grde -o m", "did you mean 'grade'?"),
        ("fit d.csv --target grade --ignore prize -o m", "did you mean 'price'?"),
        ("fit d.csv --target grade --ignore grade -o m", "cannot be passed to --ignore"),
        ("fit d.csv --target 4 --ignore 0 1 2 3 -o m", "got 0 feature columns"),
        ("fit d.csv --target id -o m", "200 distinct values"),
        ("fit d.csv --target id --task classification -o m", "a class with two or more rows"),
        ("fit d.csv --target grade --task regression -o m", "which holds numbers"),
        ("fit d.csv --target grade --loss poisson -o m", "which holds numbers"),
        ("fit d.csv --target price --loss poisson --ignore id -o m", "zero or more"),
        ("fit d.csv --target price --loss poisson --class-weight balanced -o m", "for class"),
        ("fit d.csv --target grade --class-weight 02=3 -o m", "names '02'; the classes"),
        ("fit d.csv --target grade --class-weight 01=3 01=2 -o m", "names a class twice"),
        ("fit d.csv --target grade --class-weight 01=3 balanced -o m", "but not both"),
        ("fit d.csv --target grade --class-weight 01=2 02=3 -o m", "names '02'; the classes"),
        ("fit d.csv --target grade --task classification --loss poisson -o m", "the task is class"),
        ("fit few.csv --no-header --skip 1 --target a -o m", "pass an index from 0 to 1"),
        ("fit few.csv --target a --group shops --test d.csv -o m", "--group needs two or more"),
        ("fit few.csv --target a --time shops --test d.csv -o m", "--time needs two or more"),
        ("fit d.csv --target grade --class-weight 3 -o m", "LABEL=WEIGHT"),
        ("fit d.csv --target grade --weight size -o m", "a weight must be zero or more"),
        ("fit d.csv --target grade --group grade -o m", "cannot be passed to --ignore, --group"),
        ("fit d.csv --target price --time grade -o m", "needs dates, times or numbers"),
        ("fit d.csv --target price --time size --random-split -o m", "not allowed with"),
        ("fit d.csv --target price --test few.csv -o m", "few.csv lacks columns"),
        ("predict m d.csv --interval", "is for regression"),
        ("predict m d.csv --interval 90", "below 1"),
        ("fit few.csv --target a -o m", "5 or more rows"),
        ("fit few.csv --target shops -o m", "two or more distinct values"),
        ("fit inf.csv --target a -o m", "data row 2 has inf in column 'size'"),
        ("predict m inf.csv", "data row 2 is infinite in column 'size'"),
        ("fit absent.csv --target a -o m", "absent.csv: No such file"),
        ("fit d.csv --target grade -o no/m", "cannot write no/m"),
        ("fit d.csv --target grade -o .", "is a directory"),
        ("fit d.csv --target grade -o link", "is an input"),
        ("fit d.csv --target grade -o m --report no/r.html", "cannot write no/r.html"),
        ("fit d.csv --target grade -o m --report ./m", "two outputs"),
        ("predict m d.csv -o m", "is an input"),
        ("predict d.csv m", "not a jaxnn model"),
        ("predict m few.csv", "'shop', 'size'; did you mean 'shops'?"),
        ("predict m bad.csv -o few.csv", "line 3"),
        ("evaluate m bad.csv", "lacks the target 'grade'"),
        ("evaluate m d.csv --target shop", "is an input of the model"),
        ("export m -o m", "is an input"),
        ("inspect d.csv --kinds size=real", "--kinds"),
    ],
)
def test_invalid_command_is_explained_and_changes_no_file(
    cli, working_directory, monkeypatch, command, message
):
    Path("few.csv").write_text("a,shops\n1,1\n2,1\n")
    Path("bad.csv").write_text("shop,size\n7,1\n7,big\n")
    Path("inf.csv").write_text("shop,size,a\n7,1,x\n7,inf,y\n")
    os.link("d.csv", "link")
    for estimator_class in jaxnn.MLPClassifier, jaxnn.MLPRegressor:
        monkeypatch.setattr(estimator_class, "fit", lambda *_, **__: pytest.fail("fit was called"))
    original_files = read_files(working_directory)
    result = cli(*command.split())
    assert result.status and not result.out
    assert message in result.err and len(result.err.splitlines()) <= 2
    assert read_files(working_directory) == original_files


class _InterruptingFinalizer:
    def __del__(self):
        raise KeyboardInterrupt


def _interrupt_in_finalizer():
    _InterruptingFinalizer()
    for _ in range(1000):
        time.sleep(0.01)


def _raise_disk_full(*args, **kwargs):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("raise_failure", "message"),
    [
        (_raise_disk_full, "jaxnn: out.csv: No space left on device\n"),
        (lambda: signal.raise_signal(signal.SIGINT), "jaxnn: interrupted\n"),
        (_interrupt_in_finalizer, "jaxnn: interrupted\n"),
        (lambda: signal.raise_signal(signal.SIGTERM), "jaxnn: interrupted\n"),
    ],
)
def test_failed_predict_keeps_the_previous_output(
    cli, working_directory, monkeypatch, raise_failure, message
):
    Path("out.csv").write_text("previous")
    original_files, format_csv_rows = read_files(working_directory), predict.format_csv_rows

    def fail_after_header(columns):
        return format_csv_rows(columns) if len(columns["prediction"]) == 1 else raise_failure()

    monkeypatch.setattr(predict, "format_csv_rows", fail_after_header)
    # A background process starts with SIGINT ignored.
    previous_handlers = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)
    }
    signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    raise_on_termination()
    result = cli("predict", "m", "d.csv", "-o", "out.csv")
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)
    assert result.status and result.err == message
    assert read_files(working_directory) == original_files


class _LimitedStream(io.RawIOBase):
    """An unbuffered stream that takes at most 100 bytes in a write, and `capacity` in total."""

    def __init__(self, capacity):
        self.capacity, self.data = capacity, b""

    def writable(self):
        return True

    def write(self, data):
        byte_count = min(len(data), 100, self.capacity - len(self.data)) or _raise_disk_full()
        self.data += bytes(data[:byte_count])
        return byte_count


def run_with_limited_stdout(command, capacity):
    """Return the exit status of `command`, and the text that its standard output accepted."""
    stream = _LimitedStream(capacity)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(os, "environ", dict(os.environ))
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(stream, "utf-8", write_through=True))
        return main(command.split()), stream.data.decode()


@pytest.mark.parametrize("command", ["predict m d.csv", "evaluate m d.csv --json", "inspect d.csv"])
def test_short_write_to_stdout_is_completed_or_fails(cli, working_directory, capsys, command):
    expected = cli(*command.split()).out
    assert run_with_limited_stdout(command, len(expected)) == (0, expected)
    assert run_with_limited_stdout(command, len(expected) - 1) == (1, expected[:-1])
    assert "jaxnn: standard output: No space left on device" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "stdout_capacity", "message"),
    [
        ("--test bad.csv", 10_000, "line 3"),
        ("--report r.html", 10_000, "No space left"),
        ("--json", 10, "standard output"),
    ],
)
def test_fit_that_fails_after_training_keeps_the_previous_model(
    working_directory, monkeypatch, capsys, options, stdout_capacity, message
):
    Path("bad.csv").write_text("shop,size,grade\n7,1,01\n7,big,01\n")
    monkeypatch.setattr(Evaluation, "to_html", _raise_disk_full)
    Path("m").write_text("previous")
    original_files = read_files(working_directory)
    command = f"fit d.csv --target grade --ignore id price --quick -o m {options}"
    status, _ = run_with_limited_stdout(command, stdout_capacity)
    error = capsys.readouterr().err
    assert status == 1 and "Training on" in error and message in error
    assert read_files(working_directory) == original_files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "heavy_packages"),
    [
        ("--help", {"jax", "pandas", "numpy"}),
        ("inspect d.csv", {"jax", "sklearn"}),
        ("fit d.csv --target absent -o m", {"sklearn", "matplotlib"}),
    ],
)
def test_fast_paths_skip_heavy_imports(working_directory, command, heavy_packages):
    arguments = [sys.executable, "-X", "importtime", "-m", "jaxnn", *command.split()]
    process = subprocess.run(arguments, capture_output=True, text=True)
    assert process.returncode == 0 or "there is no column" in process.stderr
    packages = {line.split("|")[-1].strip().split(".")[0] for line in process.stderr.splitlines()}
    assert "argparse" in packages and not packages & heavy_packages


@pytest.mark.slow
def test_fit_that_cannot_save_gives_no_report_and_no_result(
    cli, working_directory, monkeypatch, fit_calls
):
    monkeypatch.setattr(jaxnn, "save", _raise_disk_full)
    original_files = read_files(working_directory)
    result = cli("fit", "d.csv", "--target", "grade", "--json", "--report", "r.html", "-o", "m")
    assert result.status == 1 and "No space left" in result.err and not result.out
    assert read_files(working_directory) == original_files


@pytest.mark.slow
def test_terminated_fit_exits_with_130_and_keeps_the_previous_model(working_directory):
    original_files = read_files(working_directory)
    command = "-m jaxnn fit d.csv --target grade --ignore id -o m"
    with subprocess.Popen([sys.executable, *command.split()], stderr=subprocess.PIPE) as process:
        assert any(line.startswith(b"Training on") for line in process.stderr)
        process.terminate()
        assert process.wait(120) == 130
    assert read_files(working_directory) == original_files


@pytest.mark.slow
def test_closed_pipe_exits_silently(working_directory):
    read_end, write_end = os.pipe()
    os.close(read_end)
    arguments = [sys.executable, "-m", "jaxnn", "predict", "m", "d.csv"]
    process = subprocess.run(arguments, stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (process.returncode, process.stderr) == (141, b"")
