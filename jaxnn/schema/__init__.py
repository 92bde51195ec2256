"""Cell parsing, column type inference and drift detection. docs/columns.md has the rules."""
