BIN := .venv/bin
INSTALLED := .venv/.installed

# The pinned PyTorch has wheels up to Python 3.14, and MLX has none for an Intel Python on a Mac.
PYTHONS := $(or $(PYTHON),python3 python3.14 python3.13 python3.12 python3.11 $(BIN)/python)
SUITS := import ensurepip, platform, sys; \
	sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 14) or (sys.platform, platform.machine()) == ("darwin", "x86_64"))
FOUND = $(shell for p in $(PYTHONS); do $$p -c '$(SUITS)' 2>/dev/null && echo $$p && break; done)
NO_PYTHON := This needs Python 3.11 to 3.14 with venv, built for arm64 on a Mac. Tried: $(PYTHONS). Get one with \
	`brew install python@3.13`, `uv python install 3.13` or `apt install python3-venv`, or name one with PYTHON=PATH

unexport PYTHONDONTWRITEBYTECODE

WORK ?= build/bench

.PHONY: test lint demo bench bench-quality

$(INSTALLED): pyproject.toml setup.py constraints.txt $(shell find mlx_assay -name '*.c')
	@$(BIN)/python -c 'import pip; $(SUITS)' 2>/dev/null || $(or $(FOUND),$(error $(NO_PYTHON))) -m venv --clear .venv
	@# An old kernel would be loaded in place of a new one, or hide a build that failed.
	find mlx_assay -name '*.so' -delete
	@# Python compiles the few modules that are imported. Compiling all would take longer than the rest.
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev,vision,retrieval,speech,bench]'
	touch $@

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile --quiet

demo: $(INSTALLED)
	$(BIN)/mlx-assay convert HuggingFaceTB/SmolLM2-135M-Instruct --bits 4 --effort low -o out
	$(BIN)/mlx-assay generate out --prompt "Why is the sky blue?" --max-tokens 40

# Each rewrites its tables and plots in docs/. The inputs take about 60 GB in WORK.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.into_docs speed.conversion $(WORK) --plot docs/images/speed.png
	$(BIN)/python -m benchmarks.into_docs speed.kernel
	$(BIN)/python -m benchmarks.into_docs speed.generation

bench-quality: $(INSTALLED)
	$(if $(TEXT),,$(error Give the text to score on, such as WikiText-2's test split: make $@ TEXT=test.txt))
	$(BIN)/python -m benchmarks.into_docs quality.size_against_loss $(WORK)/quality $(TEXT) --plot docs/images/quality.png
