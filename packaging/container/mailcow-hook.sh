#!/bin/sh
# Builds our layer on the Postfix image that mailcow now names, and starts it.
# Copy it beside update.sh, as post_update_hook.sh.
set -eu
cd "$(dirname "$0")"
base=$(grep -m 1 -o 'ghcr.io/mailcow/postfix:[^ "]*' docker-compose.yml)
sed -i --follow-symlinks '/^IDMX_BASE=/d' mailcow.conf
printf 'IDMX_BASE=%s\n' "$base" >>mailcow.conf
IDMX_BASE=$base docker compose up -d --build --no-deps postfix-mailcow
