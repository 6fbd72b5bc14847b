# Each target installs what it needs into .venv.
#
#   make train [FILE=my.txt] [ARGS="--steps 500"]
#   make test [ARGS="--device cuda"]
#   make lint
#   make docs

PYTHON ?= python3
VENV := .venv
FILE :=
ARGS :=

# cuda12, cuda13 or nothing. Without site packages (-S), the probe's remedy is to install the
# extra that suits this driver and card.
PROBE := import runpy; print(runpy.run_path("minifw/kernels/cuda/probe.py")["probe"]().remedy)
EXTRA := $(shell $(PYTHON) -I -S -c '$(PROBE)' | grep -o 'cuda[0-9][0-9]*')

# The tests' PyTorch needs CUDA 13's packages, which cannot be installed beside CUDA 12's.
comma := ,
ifeq ($(EXTRA),cuda12)
TEST_VENV := $(VENV)/test
TEST_EXTRAS := test
else
TEST_VENV := $(VENV)
TEST_EXTRAS := test$(if $(EXTRA),$(comma)$(EXTRA))
endif

# $(call install,FOLDER,EXTRAS): a stamp spares the next run the wait for pip.
define install
test -x $(1)/bin/pip || $(PYTHON) -m venv $(1)
$(1)/bin/python -m pip install --editable ".$(if $(2),[$(2)])"
touch $@
endef

.PHONY: train test lint docs
.NOTPARALLEL:

train: $(VENV)/installed-train$(EXTRA)
	$(VENV)/bin/minifw train $(if $(FILE),"$(FILE)") $(ARGS)

test: $(TEST_VENV)/installed-test$(EXTRA)
	$(TEST_VENV)/bin/python -m compileall -q minifw
	$(TEST_VENV)/bin/python -m pytest -n auto $(ARGS)

lint: $(VENV)/installed-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/installed-docs
	$(VENV)/bin/mkdocs build --strict

$(VENV)/installed-docs: pyproject.toml
	$(call install,$(VENV),docs)

$(VENV)/installed-train$(EXTRA): pyproject.toml
	$(call install,$(VENV),$(EXTRA))

$(TEST_VENV)/installed-test$(EXTRA): pyproject.toml
	$(call install,$(TEST_VENV),$(TEST_EXTRAS))

$(VENV)/installed-lint: pyproject.toml
	$(call install,$(VENV),lint)
