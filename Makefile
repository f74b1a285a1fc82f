PYTHON ?= /usr/bin/python3
BIN := .venv/bin
.DEFAULT_GOAL := demo

ifneq ($(origin RELEASE),command line)
include $(wildcard make/*.mk)
else
# With RELEASE=trixie, say, the same targets are made in a clean root of that release of Debian.
# The other variables of the command line get there through the environment.
GOALS := $(or $(MAKECMDGOALS),$(.DEFAULT_GOAL))
.PHONY: $(GOALS) in-release

$(GOALS): in-release
	@:

in-release:
	@tools/scripts/in-release $(RELEASE) make $(GOALS)
endif
