PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# An install copies these, so it is done again when one changes.
COPIED := pyproject.toml extensions/package-lock.json extensions/build.mjs $(shell find extensions/src -type f)

.PHONY: lab test test-long lint bench wheel clean

lab: $(VENV)/.examples
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks/tour.ipynb \
		--HTMLExporter.filters=clean_html=workbench.ui.exporting.clean_html $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -n auto -m 'not long' $(ARGS)

test-long: $(VENV)/.test
	$(BIN)/pytest -n auto -m long $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd extensions && { test -d node_modules || npm ci; } && npm run --silent lint

bench: $(VENV)/.examples
	$(BIN)/workbench bench $(ARGS)

wheel: $(BIN)/pip
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

clean:
	rm -rf $(VENV) dist extensions/labextension extensions/lib extensions/node_modules workbench/ui/built

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or later is needed: set PYTHON" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
$(VENV)/.examples $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(COPIED) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
