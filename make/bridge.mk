TEST_PACKAGES += haproxy postgrey postfix-policyd-spf-python
