PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: test lint demo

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
