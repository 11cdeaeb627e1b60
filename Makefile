VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin

.PHONY: demo test test-gpu

$(BIN)/python$(VERSION):
	@$(PYTHON) -c 'import sys; sys.exit(not sys.version.startswith("$(VERSION)."))' 2>/dev/null || \
		{ echo "tbrnet needs Python $(VERSION): install it (uv python install $(VERSION)), or give make PYTHON=/path/to/it." >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

# A strict editable install is what lets mypy find the package; it is redone for each new file.
$(BIN)/tbrnet: $(BIN)/python$(VERSION) pyproject.toml requirements.txt $(shell find decode extract features prediction -name '*.py')
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]' --config-settings editable_mode=strict
	touch $@

demo: $(BIN)/tbrnet
	$(BIN)/python benchmarks/synthetic.py demo/videos
	$(BIN)/tbrnet run demo/videos demo

test: $(BIN)/tbrnet
	command -v chromium || command -v google-chrome || $(BIN)/playwright install chromium
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy -p tbrnet
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist worksteal

test-gpu: $(BIN)/tbrnet
	TBRNET_REQUIRE_GPU=1 $(BIN)/pytest -k cuda
	$(BIN)/python benchmarks/speed.py extraction
