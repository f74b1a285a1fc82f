BUILD_PACKAGES := python3-venv python3-dev gcc libc6-dev libmilter-dev
LAB_PACKAGES := postfix postfix-lmdb opendkim nsd iproute2 netbase e2fsprogs
TEST_PACKAGES += git redis-server nginx-light postsrsd sasl2-bin libsasl2-modules supervisor

.PHONY: demo test test-unit lint lock lab

demo: lab
	@tools/scripts/in-lab $(BIN)/python -m tools.demo

test: lab
	@tools/scripts/install-packages $(TEST_PACKAGES)
	tools/scripts/in-lab $(BIN)/pytest -q -n 8 --dist loadfile --no-loadscope-reorder $(TESTS)

test-unit: .venv/installed
	$(BIN)/pytest -q $(or $(TESTS),tests/unit)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Needs uv.
lock:
	uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml -o requirements.lock
	uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --extra dev -c requirements.lock -o requirements-dev.lock

# The lab starts the product hundreds of times, and under sudo it writes no bytecode.
lab: .venv/installed
	@tools/scripts/install-packages $(LAB_PACKAGES)
	@$(BIN)/python -m compileall -q idmx_milter policy_service

.venv/installed: requirements-dev.lock pyproject.toml
	@tools/scripts/install-packages $(BUILD_PACKAGES)
	@echo "Installing the locked Python libraries into .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install -q -r requirements-dev.lock
	@$(BIN)/pip install -q --no-deps --no-build-isolation -e .
	@touch $@
