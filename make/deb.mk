DEB_BUILD_PACKAGES := build-essential debhelper python3-milter
DEB_TEST_PACKAGES := debootstrap lintian pebble
DEB_TREE := build/deb/postfix-idmx
DEB_WHEELS := build/deb/wheels
# The clean Debian root, which is kept between runs and never written to by the tests.
DEB_ROOT ?= /var/tmp/postfix-idmx-root

.PHONY: deb test-deb

deb: $(DEB_WHEELS)/requirements.txt
	@tools/scripts/install-packages $(DEB_BUILD_PACKAGES)
	@rm -rf $(DEB_TREE) build/deb/postfix-idmx_* dist/postfix-idmx_*.deb
	@mkdir -p $(DEB_TREE) dist
	@tar -c --exclude=__pycache__ idmx_milter policy_service packaging docs README.md | tar -xC $(DEB_TREE)
	@cp -r packaging/debian $(DEB_WHEELS) $(DEB_TREE)
	@echo "Building the package; the log is build/deb/log"
	@(cd $(DEB_TREE) && nice dpkg-buildpackage --build=binary --no-sign) >build/deb/log 2>&1 \
		|| { tail -n 20 build/deb/log; exit 1; }
	@cp build/deb/postfix-idmx_*.deb dist
	@ls dist/postfix-idmx_*.deb

test-deb: deb lab
	@tools/scripts/install-packages $(DEB_TEST_PACKAGES)
	@nice tests/deb/make-root $(DEB_ROOT) postfix postfix-lmdb python3 python3-milter procps certbot
	nice tools/scripts/in-lab env DEB_ROOT=$(DEB_ROOT) $(BIN)/pytest -v -x tests/deb/check_*.py $(TESTS)

# Debian's own pymilter is recent enough, so it is a dependency and is not bundled.
$(DEB_WHEELS)/requirements.txt: requirements.lock | .venv/installed
	@echo "Fetching the locked libraries into $(DEB_WHEELS)"
	@rm -rf $(DEB_WHEELS) && mkdir -p $(DEB_WHEELS)
	@grep -v '^pymilter==' $< >$@.new
	@$(BIN)/pip download -q --no-deps --only-binary=:all: -r $@.new -d $(DEB_WHEELS)
	@mv $@.new $@
