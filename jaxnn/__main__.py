"""`python -m jaxnn` is the command `jaxnn`."""

from jaxnn.cli import run_program

if __name__ == "__main__":
    raise SystemExit(run_program())
