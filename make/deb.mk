DEB_BUILD_PACKAGES := build-essential debhelper python3-milter
DEB_TEST_PACKAGES := git lintian pebble
DEB_TREE := build/deb/postfix-idmx
DEB_WHEELS := build/deb/wheels
# The libraries fit one Python, so each Debian release has its own package. Testing has no number.
DEB_SUFFIX := +deb$(shell . /etc/os-release && echo "$${VERSION_ID:-$$VERSION_CODENAME}")
DEB_CODENAME := $(shell . /etc/os-release && echo "$$VERSION_CODENAME")
# The commits of the releases that the upgrade is tested from.
DEB_RELEASED := 1deeaac a4cc29f
ROOTS ?= /var/tmp/postfix-idmx

.PHONY: deb test-deb test-debian-upgrade

deb: $(DEB_WHEELS)/requirements.txt
	@tools/scripts/install-packages $(DEB_BUILD_PACKAGES)
	@rm -rf $(DEB_TREE) build/deb/postfix-idmx_* dist/postfix-idmx_*$(DEB_SUFFIX)_*.deb
	@mkdir -p $(DEB_TREE) dist
	@tar -c --exclude=__pycache__ idmx_milter policy_service packaging docs README.md CHANGELOG.md \
		postfix-examples/behind-proxy | tar -xC $(DEB_TREE)
	@cp -r packaging/debian $(DEB_WHEELS) $(DEB_TREE)
	@sed -i '1s/)/$(DEB_SUFFIX))/' $(DEB_TREE)/debian/changelog
	@echo "Building the package; the log is build/deb/log"
	@(cd $(DEB_TREE) && nice dpkg-buildpackage --build=binary --no-sign) >build/deb/log 2>&1 \
		|| { tail -n 20 build/deb/log; exit 1; }
	@cp build/deb/postfix-idmx_*.deb dist
	@ls dist/postfix-idmx_*$(DEB_SUFFIX)_*.deb

# $(call on_machine,RELEASE,TESTS): the tests boot copies of a clean root, which is kept between runs.
define on_machine
	@tools/scripts/install-packages $(DEB_TEST_PACKAGES)
	@nice tools/scripts/make-root $1 $(ROOTS)/$1-machine systemd-sysv,dbus,iproute2
	@tests/deb/download $(ROOTS)/$1-machine install postfix postfix-lmdb python3-milter python3-spf procps certbot
	nice tools/scripts/in-lab env DEB_ROOT=$(ROOTS)/$1-machine $(BIN)/pytest -v -x $2 $(TESTS)
endef

test-deb: deb $(DEB_RELEASED:%=build/released/%/dist) lab
	$(call on_machine,$(DEB_CODENAME),tests/deb/check_*.py)

test-debian-upgrade: lab
	@$(MAKE) --no-print-directory deb RELEASE=bookworm
	@$(MAKE) --no-print-directory deb RELEASE=trixie
	$(call on_machine,bookworm,tests/deb/debian_upgrade.py)

build/released/%/dist: | .venv/installed
	@tools/scripts/install-packages git
	@rm -rf $(@D) && mkdir -p $(@D)
	@git -c safe.directory='*' archive --output=$(@D)/source.tar $*
	@tar -xf $(@D)/source.tar -C $(@D)
	@$(MAKE) -C $(@D) --no-print-directory --assume-old=.venv/installed BIN=$(abspath $(BIN)) deb \
		|| { rm -rf $@; exit 1; }

# Debian's own pymilter and pyspf are recent enough, so they are dependencies and are not bundled.
$(DEB_WHEELS)/requirements.txt: requirements.lock | .venv/installed
	@echo "Fetching the locked libraries into $(DEB_WHEELS)"
	@rm -rf $(DEB_WHEELS) && mkdir -p $(DEB_WHEELS)
	@grep -vE '^(pymilter|pyspf)==' $< >$@.new
	@$(BIN)/pip download -q --no-deps --only-binary=:all: -r $@.new -d $(DEB_WHEELS)
	@mv $@.new $@
