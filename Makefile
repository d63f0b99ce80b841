PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

WORK ?= build/bench

.PHONY: test lint demo bench bench-quality

$(INSTALLED): pyproject.toml setup.py constraints.txt $(shell find mlx_assay -name '*.c')
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,vision,bench]'
	touch $@

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile --quiet

demo: $(INSTALLED)
	$(BIN)/mlx-assay convert HuggingFaceTB/SmolLM2-135M-Instruct --bits 4 -o out
	$(BIN)/mlx-assay generate out --prompt "Why is the sky blue?" --max-tokens 40

# Each rewrites its tables and plots in docs/. The inputs take about 60 GB in WORK.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.into_docs speed.conversion $(WORK) --plot docs/images/speed.png
	$(BIN)/python -m benchmarks.into_docs speed.kernel
	$(BIN)/python -m benchmarks.into_docs speed.generation

bench-quality: $(INSTALLED)
	$(if $(TEXT),,$(error Give the text to score on, such as WikiText-2's test split: make $@ TEXT=test.txt))
	$(BIN)/python -m benchmarks.into_docs quality.size_against_loss $(WORK)/quality $(TEXT) --plot docs/images/quality.png
