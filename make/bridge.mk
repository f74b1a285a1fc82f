TEST_PACKAGES += haproxy
