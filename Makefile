# Each target installs what it needs into .venv. ARGS goes to the command: make run ARGS="--tree --tbo"
PYTHON ?= python3
WITH = $(PYTHON) tools/environment.py

.PHONY: run bench test matrix lint

run:
	@$(WITH) -- -m portable_nsa run $(ARGS)

bench:
	@$(WITH) -- -m portable_nsa bench $(ARGS)

test:
	@$(WITH) test -- -m pytest -n auto --maxprocesses 16 --dist worksteal $(ARGS)

matrix:
	@$(WITH) test -- -m ci.matrix $(TARGET) $(ARGS)

lint:
	@$(WITH) test lint -- -m ruff check .
	@$(WITH) test lint -- -m ruff format --check .
	@$(WITH) test lint -- -m mypy
