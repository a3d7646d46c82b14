PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench gpu

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal --ignore tests/gpu
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 TRITON_INTERPRET=1 $(BIN)/pytest -q -n 2 --dist worksteal tests/gpu

bench: .venv/installed
	$(BIN)/python bench/train.py $(if $(DATA),--data $(DATA))

gpu: .venv/installed-dev
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU.')"
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n logical --maxprocesses 12 tests/gpu
	$(BIN)/python bench/gpu_workflow.py $(if $(DATA),--data $(DATA))
	$(BIN)/python bench/gpu.py $(if $(DATA),--data $(DATA))

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
