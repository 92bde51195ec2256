"""Reading tables from files. docs/files.md has the rules."""
