PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

.PHONY: demo cuda test test-slow test-oldest lint docs pictures clean

demo: $(READY)
	$(BIN)/deel-style-lip train --out demo --overwrite
	$(BIN)/deel-style-lip info demo/model.keras

# Adds the GPU kernels, and fails if they were not built. It needs nvcc but no GPU.
cuda: $(READY)
	rm -f deel_style_lip/_cuda_for_*.so
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	@ls deel_style_lip/_cuda_for_*.so || { echo "Is nvcc installed? See docs/gpu.md."; exit 1; }

test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -n 2 -m slow
	$(BIN)/pytest -n 2 -k test_random_ --ignore tests/backend/test_platforms.py --cases 2000

test-oldest: $(READY)
	.ci/oldest

docs: $(READY)
	$(BIN)/python docs/site/gather.py
	PATH="$(CURDIR)/$(BIN):$$PATH" zensical build --clean --strict

pictures: $(READY)
	cd tutorials/pictures && for file in ../*.py; do ../../$(BIN)/python $$file || exit; done
	cd tutorials/pictures && rm -r *.html *.json forecast_step

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml setup.py $(wildcard kernels/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[all]"
	touch $@

clean:
	rm -rf .venv .peers build demo site *.egg-info deel_style_lip/*.so
