# For the tests of many domains: two zone checkers beside nsd's, and a table that cannot be listed.
TEST_PACKAGES += bind9-utils knot-dnssecutils postfix-sqlite

.PHONY: settings

# Writes the settings reference, its man page and the example file from packaging/settings.toml.
settings:
	$(PYTHON) packaging/settings.py
