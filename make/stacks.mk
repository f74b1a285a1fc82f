STACK_PACKAGES := postfix-mysql postfix-pcre postfix-sqlite libsasl2-modules mariadb-server \
	dovecot-core dovecot-lmtpd amavisd-new spamassassin rspamd opendmarc postgrey postsrsd \
	nginx-light libnginx-mod-mail

.PHONY: test-stacks

# The tests of one stack share a process, and so its running programs.
test-stacks: lab
	@tools/scripts/install-packages $(STACK_PACKAGES)
	tools/scripts/in-lab $(BIN)/pytest -q -n 4 --dist loadgroup $(or $(TESTS),tests/stacks)
