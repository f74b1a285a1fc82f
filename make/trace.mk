# journald and journalctl, for the test of trace.
TEST_PACKAGES += systemd

bench: STACK_PACKAGES += systemd libfaketime
