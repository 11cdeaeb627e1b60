PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu

# A strict editable install is what lets mypy find the package; it is redone for each new file.
$(BIN)/tbrnet: pyproject.toml requirements.txt $(shell find decode extract features -name '*.py')
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]' --config-settings editable_mode=strict
	touch $@

demo: $(BIN)/tbrnet
	$(BIN)/python benchmarks/synthetic.py demo/videos
	$(BIN)/tbrnet run demo/videos demo

test: $(BIN)/tbrnet
	command -v chromium || command -v google-chrome || $(BIN)/playwright install chromium
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy -p tbrnet
	$(BIN)/pytest

test-gpu: $(BIN)/tbrnet
	TBRNET_REQUIRE_GPU=1 $(BIN)/pytest -k cuda
