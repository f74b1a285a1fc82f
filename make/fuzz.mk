ATHERIS_VERSION := 3.0.0
ATHERIS := .venv/atheris-$(ATHERIS_VERSION)
# Seconds for each target, and which targets; none named means all.
FUZZ_SECONDS ?= 30
FUZZ_TARGETS ?=

.PHONY: fuzz

fuzz: $(ATHERIS)
	@PYTHONPATH=$(ATHERIS) $(BIN)/python -m tools.fuzz --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)

$(ATHERIS): | .venv/installed
	@echo "Installing atheris $(ATHERIS_VERSION) into $@"
	@$(BIN)/pip install -q --no-deps --target $@ atheris==$(ATHERIS_VERSION)
