# Adds IDMX to mailcow. Copy it beside docker-compose.yml, as docker-compose.override.yml.
# mailcow-hook.sh keeps IDMX_BASE in mailcow.conf at the image that mailcow names.
services:
  postfix-mailcow:
    image: localhost/postfix-mailcow-idmx
    # Built only if it is missing, so that no start of the stack depends on a build.
    pull_policy: never
    build:
      context: ${IDMX_SOURCE:-/usr/local/src/postfix-idmx}
      dockerfile: packaging/container/Dockerfile
      args:
        BASE: ${IDMX_BASE:-ghcr.io/mailcow/postfix:3.10.12-1}
    ports:
      - "${IDMX_PORT:-8443}:8443"
    volumes:
      # Not below data/, where update.sh could commit the keys.
      - /etc/postfix-idmx:/etc/postfix-idmx:z
      - /var/lib/postfix-idmx:/var/lib/postfix-idmx:z
