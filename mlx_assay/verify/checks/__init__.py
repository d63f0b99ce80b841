"""One module for each question that `verify` asks of a folder.

Each has one function, `check(context)`, which yields findings. `table.py` lists them in order and runs them.
"""
