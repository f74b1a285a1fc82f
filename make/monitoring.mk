TEST_PACKAGES += pflogsumm

# For the recipes of docs/regeneration.md.
test-stacks: STACK_PACKAGES += supervisor
