# make image BASE=ghcr.io/docker-mailserver/docker-mailserver:latest IMAGE=mailserver-idmx
IMAGE ?= localhost/postfix-idmx
# Or "podman", which keeps the base's health check only with IMAGE_OPTIONS="--format docker".
ENGINE ?= docker
IMAGE_OPTIONS ?=
DOCKERFILE ?= packaging/container/Dockerfile

.PHONY: image test-containers

image:
	@[ -n "$(BASE)" ] || { echo "Name your Postfix image: make image BASE=IMAGE" >&2; exit 1; }
	$(ENGINE) build $(IMAGE_OPTIONS) --file $(DOCKERFILE) --build-arg BASE=$(BASE) --tag $(IMAGE) .

# The images are kept between runs, in a store of their own.
PODMAN = $(if $(filter 0,$(shell id -u)),,sudo) env \
	CONTAINERS_CONF=$(abspath tests/containers/containers.conf) \
	CONTAINERS_STORAGE_CONF=$(abspath tests/containers/storage.conf)
# So that pip trusts what this machine trusts, such as a mirror.
TRUST := --volume /etc/ssl/certs/ca-certificates.crt:/run/roots.pem:ro

test-containers: lab
	@tools/scripts/install-packages podman runc
	@nice tools/scripts/make-root $(DEB_CODENAME) $(ROOTS)/$(DEB_CODENAME)-container
	@$(PODMAN) nice tests/containers/build-base $(ROOTS)/$(DEB_CODENAME)-container localhost/stock
	@$(MAKE) --no-print-directory image ENGINE="$(PODMAN) nice podman" BASE=localhost/stock \
		IMAGE=localhost/layered IMAGE_OPTIONS="--quiet --layers --network host $(TRUST)"
	$(PODMAN) tools/scripts/in-lab $(BIN)/pytest -v -x $(or $(TESTS),tests/containers)
