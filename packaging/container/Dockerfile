# Adds postfix-idmx to a Postfix image that is based on Debian 12 or later. See docs/containers.md.
# The image keeps its entry point, its command and its health check.
ARG BASE

FROM ${BASE} AS build
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    ca-certificates python3-venv python3-dev gcc libc6-dev libmilter-dev
COPY requirements.lock /source/
RUN /usr/bin/python3 -m venv /opt/postfix-idmx \
    && /opt/postfix-idmx/bin/pip install --no-cache-dir --requirement /source/requirements.lock
COPY . /source/
RUN /opt/postfix-idmx/bin/pip install --no-cache-dir --no-deps /source

FROM ${BASE}
# The IDs are fixed, so that the files on the volumes keep their owners in the next image.
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    ca-certificates python3 libmilter1.0.1 supervisor \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --system --gid 525 postfix-idmx \
    && groupadd --system --gid 526 postfix-idmx-bridge \
    && useradd --system --uid 525 --gid 525 --groups postdrop,postfix \
        --home-dir /nonexistent --shell /usr/sbin/nologin postfix-idmx \
    && useradd --system --uid 526 --gid 526 --groups postdrop \
        --home-dir /nonexistent --shell /usr/sbin/nologin postfix-idmx-bridge \
    && mkdir -p /usr/libexec/postfix-idmx \
    && dpkg-divert --local --rename --divert /usr/libexec/postfix-idmx/postfix /usr/sbin/postfix \
    && ln -s /opt/postfix-idmx/bin/postfix-idmx /usr/local/bin/
COPY --from=build /opt/postfix-idmx /opt/postfix-idmx
COPY packaging/container/supervisord.conf /opt/postfix-idmx/
COPY packaging/container/postfix /usr/sbin/postfix
# A copy of the source may have lost the mode.
RUN chmod 755 /usr/sbin/postfix && postfix-idmx --version
