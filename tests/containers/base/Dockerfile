# A Postfix image with the habits of the real ones that are hardest on us.
ARG ROOT
FROM ${ROOT}
RUN echo 'path-exclude /usr/share/doc/*' >/etc/dpkg/dpkg.cfg.d/slim \
    && printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod 755 /usr/sbin/policy-rc.d \
    && apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        netbase postfix supervisor syslog-ng-core \
    && useradd alice
COPY . /opt/stack/
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin
# The Makefile mounts this file while our layer is built.
ENV PIP_CERT=/run/roots.pem
CMD ["supervisord", "-c", "/opt/stack/supervisord.conf"]
