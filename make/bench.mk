# Arguments, such as BENCH="loopback --cpu" or SOAK="--seed 7". Both commands take --help.
BENCH ?=
SOAK ?=

.PHONY: bench soak

bench: lab
	@tools/scripts/install-packages $(STACK_PACKAGES)
	@tools/scripts/in-lab $(BIN)/python -m tools.bench $(BENCH)

soak: lab
	@tools/scripts/in-lab $(BIN)/python -m tools.soak $(SOAK)
