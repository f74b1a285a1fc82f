# For the tests of many domains: two zone checkers beside nsd's, and a table that cannot be listed.
TEST_PACKAGES += bind9-utils knot-dnssecutils postfix-sqlite
