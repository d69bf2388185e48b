PYTHON ?= python3
PROFILE ?= demo
PROCESSES ?= 1
BIN := .venv/bin

# Options reach the command through the environment, so a path with spaces or quotes stays one argument.
export PROFILE DATA MODEL AGAINST NOTEBOOKS SEED SETTINGS PROCESSES OPTIONS IMAGES ONLY
CLI := $(BIN)/python -m notebooks.cli

.PHONY: help install demo audit reproduce publish lab lint test bench

help:  ## list the targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile

install: .venv/installed  ## create .venv (every other target does this when needed)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[notebooks,test]'
	touch $@

demo: install  ## train drawn birds' explanations to follow a flip, shift, zoom and tilt, beside two controls: SEED=
	@$(CLI) reproduce --profile demo --notebooks '15 11' --seed "$$SEED"
	@cat "$${SUBREG_HOME:-data}/out/demo/figures/transforms_paired.md"

audit: install  ## audit, repair and export your model on your pictures: DATA= MODEL= AGAINST= OPTIONS= SETTINGS=
	@$(CLI) audit --data "$$DATA" --model "$$MODEL" --against "$$AGAINST" --options "$$OPTIONS" --settings "$$SETTINGS"

reproduce: install  ## all of a profile's notebooks: PROFILE= DATA= MODEL= NOTEBOOKS= SEED= SETTINGS= PROCESSES=
	@$(CLI) reproduce --profile "$$PROFILE" --data "$$DATA" --model "$$MODEL" --notebooks "$$NOTEBOOKS" \
		--seed "$$SEED" --settings "$$SETTINGS" --processes "$$PROCESSES"

publish: install  ## copy PROFILE's results and figures (for demo, also the notebooks) over the committed ones
	@$(CLI) publish --profile "$$PROFILE"

lab: install  ## open the tour in JupyterLab
	$(BIN)/jupyter lab --config notebooks/lab_config.py notebooks/00_tour.ipynb

lint: install  ## ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint  ## lint, unit tests, and every notebook under nbval
	OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

bench: install  ## time, memory and quality of every operation: DATA= IMAGES= ONLY=
	$(BIN)/python -m tests.benchmarks.run --data "$$DATA" --images "$${IMAGES:-2}" --only $$ONLY
