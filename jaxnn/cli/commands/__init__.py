"""One module for each command, with a `run_command(args)` function."""
