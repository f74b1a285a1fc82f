# Adds IDMX to Mailu. Copy it beside docker-compose.yml, as docker-compose.override.yml.
# Mailu is based on Alpine Linux, on which the layer has never been run.
services:
  smtp:
    image: localhost/mailu-postfix-idmx
    # Built only if it is missing, so that no start of the stack depends on a build.
    pull_policy: never
    build:
      context: ${IDMX_SOURCE:-/usr/local/src/postfix-idmx}
      dockerfile: packaging/container/Dockerfile.alpine
      args:
        BASE: ${IDMX_BASE:-ghcr.io/mailu/postfix:${MAILU_VERSION:-2024.06}}
    ports:
      - "${IDMX_PORT:-8443}:8443"
    volumes:
      - ./idmx/config:/etc/postfix-idmx:z
      - ./idmx/state:/var/lib/postfix-idmx:z
      - ./certs:/certs:ro
