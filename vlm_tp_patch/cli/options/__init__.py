"""Each command's options. They import nothing of the harness, so that `--help` and `run` start at once."""
