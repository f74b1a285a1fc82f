TEST_PACKAGES += pflogsumm
