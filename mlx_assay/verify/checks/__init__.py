"""One module for each question that `verify` asks of a folder."""
