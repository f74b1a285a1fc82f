# Adds IDMX to docker-mailserver. Copy it beside compose.yaml, as compose.override.yaml.
services:
  mailserver:
    image: localhost/mailserver-idmx
    # Built only if it is missing, so that no start of the stack depends on a build.
    pull_policy: never
    build:
      context: ${IDMX_SOURCE:-/usr/local/src/postfix-idmx}
      dockerfile: packaging/container/Dockerfile
      args:
        BASE: ${IDMX_BASE:-ghcr.io/docker-mailserver/docker-mailserver:latest}
    ports:
      - "${IDMX_PORT:-8443}:8443"
    volumes:
      - ./docker-data/idmx/config/:/etc/postfix-idmx/:z
      - ./docker-data/idmx/state/:/var/lib/postfix-idmx/:z
