# Arguments, such as BENCH="loopback --cpu" or SOAK="--seed 7". Both commands take --help.
BENCH ?=
SOAK ?=

.PHONY: bench soak

bench: lab
	@scripts/in-lab $(BIN)/python -m tests.bench $(BENCH)

soak: lab
	@scripts/in-lab $(BIN)/python -m tests.soak $(SOAK)
