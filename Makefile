# make run | test | test-thorough | test-platforms | lint | bench | gpu-check | gpu-bundle | demo-detector
# The first use sets up .venv.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin
# GPU architectures, as in Darknet's Makefile: make run ARCH="-gencode arch=compute_80,code=[sm_80,compute_80]"
ifdef ARCH
export DARKNET_PY_ARCH := $(ARCH)
endif

SAMPLE := backup/embedded-sample

.PHONY: run test test-thorough test-platforms lint bench gpu-check gpu-bundle demo-detector

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-product: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-%: setup.cfg .venv/has-product
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

# jnet19's own schedule is 1.6 million iterations, so this one is cut down to a few minutes.
run: .venv/has-product
	$(BIN)/darknet-py train cfg/jnet19.cfg --batch 16 --max-batches 500 --seed 1 \
		--set learning_rate=0.01 --set burn_in=30 --set power=1 --set max_crop=256
	$(BIN)/darknet-py test cfg/jnet19.cfg $(SAMPLE)/jnet19_final.weights

test: .venv/has-test
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m "not thorough"

test-thorough: .venv/has-test
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m thorough

# Under Wine and qemu: see docs/platforms.md. For one of them: make test-platforms SYSTEMS=windows
test-platforms: .venv/has-test
	$(BIN)/python tests/platforms/run.py $(SYSTEMS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-peers
	$(BIN)/python benchmarks/bench.py $(ROWS)

# Installs nothing, so that it runs offline: see docs/gpu.md.
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu-check:
	$(GPU_PYTHON) gpu/check.py $(PARTS)

BUNDLE_PYTHON ?= 3.12
gpu-bundle:
	gpu/bundle build/darknet-py-gpu.tar.xz $(BUNDLE_PYTHON)

demo-detector: .venv/has-product
	$(BIN)/darknet-py train cfg/fashion-detector.cfg --seed 1
	$(BIN)/darknet-py test cfg/fashion-detector.cfg $(SAMPLE)/fashion-detector_final.weights
	cp $(SAMPLE)/fashion-detector_final.weights data/fashion-detector.weights
	$(BIN)/python -c "from pathlib import Path; from darknet_py.datasets.sample import compose_scene; \
		from darknet_py.formats.images import write_picture; write_picture(Path('data/scene.png'), compose_scene('valid', 1))"
