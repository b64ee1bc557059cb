PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# Every command starts faster for it, above all in the virtual machine.
COMPILE := $(BIN)/python -m compileall -q corelet runtime hooks drivers cgroupslib
TOOLS := $(CURDIR)/.tools
# Most tests wait more than they work. The virtual machine does not, so it runs alone.
SIDE_BY_SIDE := --numprocesses 3 --dist loadfile

PROGRAMS := nomad consul vault nomad-driver-podman traefik prometheus
export PATH := $(PATH)$(subst $() ,,$(PROGRAMS:%=:$(TOOLS)/%/bin)):/usr/sbin:/sbin

.PHONY: run test test-full test-docker-26 bench lint test-tools old-nomads path constraints

run: $(VENV)/has-corelet
	$(BIN)/corelet run examples/lifecycle.nomad.hcl

test: lint test-tools
	$(BIN)/pytest $(SIDE_BY_SIDE) -m "not vm and not full"
	$(BIN)/pytest -m "vm and not full" integration

test-full: lint test-tools old-nomads test-docker-26
	$(BIN)/pytest $(SIDE_BY_SIDE) -m "not vm"
	$(BIN)/pytest -m vm integration

# Debian 13's engine, with each of its two image stores. Its runc needs a newer C library.
test-docker-26: $(VENV)/has-dev-tools test-tools
	[ -x $(TOOLS)/docker-26/bin/dockerd ] || \
		scripts/unpack-debian trixie "docker.io docker-cli containerd" $(TOOLS)/docker-26
	for store in classic containerd; do \
		PATH=$(TOOLS)/docker-26/bin:$$PATH CORELET_TEST_IMAGE_STORE=$$store \
			$(BIN)/pytest $(SIDE_BY_SIDE) -m "not vm" integration/docker || exit; \
	done

# As root. For some parts or other sizes: make bench BENCH='starts weight --runs 5'
bench: $(VENV)/has-bench-tools test-tools
	$(BIN)/python -m benchmarks $(BENCH)

lint: $(VENV)/has-dev-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy examples/corelet-driver-bubblewrap/corelet_driver_bubblewrap.py
	$(BIN)/lint-imports

test-tools:
	scripts/install-test-tools $(TOOLS)

# The older servers that a node is tested against.
old-nomads:
	scripts/install-test-tools $(TOOLS) 1.9.7 1.7.7

# The PATH on which the tests find their programs.
path:
	@echo "$$PATH"

# Pins every dependency at its newest version.
constraints:
	scripts/pin-dependencies $(PYTHON) > constraints.new
	mv constraints.new constraints.txt

$(BIN)/pip:
	scripts/make-venv $(PYTHON) $(VENV)

$(VENV)/has-corelet: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@$(COMPILE)
	@touch $@

$(VENV)/has-dev-tools: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@$(COMPILE)
	@touch $@ $(VENV)/has-corelet

$(VENV)/has-bench-tools: $(VENV)/has-dev-tools
	$(INSTALL) '.[bench]'
	@touch $@
