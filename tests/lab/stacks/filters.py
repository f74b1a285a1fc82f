"""Debian's mail filters. Each reads only the settings given here, and asks only the lab's DNS."""

import shutil
import socket
import struct

from tests.lab import postsrsd
from tests.lab.nameserver import ADDRESS as NAMESERVER
from tests.lab.opendkim import listens, private_key


def _key_file(stack, name, user, stem="dkim"):
    path = stack.programs.home(name, user) / f"{stem}.key"
    path.write_bytes(private_key())
    shutil.chown(path, user)
    path.chmod(0o600)
    return path


def run_opendkim(stack, more=""):
    """On port 8891. It signs for hosted domains, and verifies other mail."""
    resolver = stack.programs.home("opendkim", "opendkim") / "unbound.conf"
    resolver.write_text(
        'server:\n  do-not-query-localhost: no\n  local-zone: "test." nodefault\n'
        f'forward-zone:\n  name: "."\n  forward-addr: {NAMESERVER}\n'
    )
    settings = f"""
        Socket inet:8891@<lo>
        Domain {",".join(stack.domains)}
        Selector dkim
        KeyFile {_key_file(stack, "opendkim", "opendkim")}
        RequireSafeKeys no
        Canonicalization relaxed/simple
        OversignHeaders From
        ResolverConfiguration {resolver}
        {more}
    """
    command = "opendkim -f -x <home>/opendkim.conf"
    stack.programs.run("opendkim", "opendkim", command, 8891, settings, ready=_has_served_a_client)


def _has_served_a_client(address, port):
    """OpenDKIM reads its resolver's file for its first client, and fails if two come at once."""
    if not listens(address, port):
        return False
    options, connect = b"O" + struct.pack("!3I", 6, 0x1FF, 0), b"Clocalhost\x004\0\x01127.0.0.1\0"
    with socket.create_connection((address, port), 30) as link:
        for packet in (options, connect):
            link.sendall(struct.pack("!I", len(packet)) + packet)
            reply = link.recv(4096)
    return reply[4:] == b"c"


def run_opendmarc(stack):
    """On port 8893. It only adds a header field."""
    settings = """
        Socket inet:8893@<lo>
        AuthservID <host>
        SPFSelfValidate true
    """
    command = "opendmarc -f -c <home>/opendmarc.conf"
    stack.programs.run("opendmarc", "opendmarc", command, 8893, settings)


def run_postgrey(stack):
    """On port 10023. It lets a sender in after one second, and never learns a client."""
    home = stack.programs.home("postgrey", "postgrey")
    command = (
        f"postgrey --inet=<lo>:10023 --dbdir={home} --delay=1 --auto-whitelist-clients=0"
        " --whitelist-clients=/dev/null --whitelist-recipients=/dev/null --hostname=<host>"
    )
    stack.programs.run("postgrey", "postgrey", command, 10023)


def run_postsrsd(stack):
    home = stack.programs.home("postsrsd", "postsrsd")
    command = postsrsd.command(home, stack.domain, *stack.domains, address=stack.loopback)
    domains = " ".join(stack.domains)  # a change restarts it
    stack.programs.run("postsrsd", "postsrsd", " ".join(command), postsrsd.PORT, domains)


def run_rspamd(stack, port, signing):
    """A milter that signs and knows GTUBE. Debian's rules and maps, which call out, stay unread."""
    for domain in stack.domains:
        _key_file(stack, "rspamd", "_rspamd", domain)
    settings = f"""
        options {{
          filters = "dkim";
          pidfile = "<home>/rspamd/pid";
          tempdir = "<home>/rspamd";
          hs_cache_dir = "<home>/rspamd";
          disable_hyperscan = true;
          url_tld = "<home>/rspamd/suffixes";
          local_addrs = ["192.168.0.0/16"];
          dns {{ nameserver = ["{NAMESERVER}"]; }}
        }}
        logging {{ type = "console"; level = "notice"; }}
        actions {{ reject = 15; add_header = 8; greylist = 7; }}
        modules {{
          path = "$PLUGINSDIR/dkim_signing.lua";
          path = "$PLUGINSDIR/milter_headers.lua";
        }}
        lang_detection {{ languages = "<home>/rspamd/languages"; }}
        dkim {{ }}
        dkim_signing {{
          path = "<home>/rspamd/$domain.key";
          selector = "dkim";
          use_esld = false;
          allow_username_mismatch = true;
          {signing}
        }}
        milter_headers {{ use = ["authentication-results", "x-rspamd-queue-id"]; }}
        worker "rspamd_proxy" {{
          bind_socket = "<lo>:{port}";
          count = 1;
          milter = yes;
          upstream "local" {{ default = yes; self_scan = yes; }}
        }}
    """
    home = stack.directory / "rspamd"
    (home / "suffixes").write_text("test\n")
    (home / "languages").mkdir(exist_ok=True)
    if not (home / "languages" / "en.json").exists():  # all of them take seconds to load
        shutil.copy("/usr/share/rspamd/languages/en.json", home / "languages")
    command = f"rspamd -f -c <home>/rspamd.conf --var=DBDIR={home} --var=RUNDIR={home}"
    stack.programs.run("rspamd", "_rspamd", command, port, settings)


def run_amavis(stack, more="", spam=True, signs=False, verifies=False):
    """Port 10024 is for any mail and 10026 for users' mail. It returns both to 10025.

    SpamAssassin has one rule, for GTUBE. There is no virus scanner.
    """
    home = stack.programs.home("amavis", "amavis")
    for name in ("tmp", "rules"):
        stack.programs.home(f"amavis/{name}", "amavis")
    (home / "rules" / "gtube.pre").write_text("loadplugin Mail::SpamAssassin::Plugin::Check\n")
    (home / "rules" / "gtube.cf").write_text(
        "body GTUBE /GTUBE-STANDARD-ANTI-UBE-TEST-EMAIL/\nscore GTUBE 1000\n"
        "use_bayes 0\ndns_available no\n"
    )
    key = _key_file(stack, "amavis", "amavis")
    keys = " ".join(f"dkim_key('{domain}', 'dkim', '{key}');" for domain in stack.domains if signs)
    settings = f"""
        $myhostname = '<host>'; $mydomain = '<domain>';
        $MYHOME = '{home}'; $TEMPBASE = $ENV{{TMPDIR}} = '{home}/tmp';
        $path = '/usr/bin:/bin';
        $do_syslog = 0; $logfile = '{home}/log'; $enable_db = 0; $max_servers = 2;
        $inet_socket_bind = '<lo>'; $inet_socket_port = [10024, 10026];
        $forward_method = $notify_method = 'smtp:[<lo>]:10025';
        @local_domains_maps = ([qw({" ".join(stack.domains)})]);
        @mynetworks = qw(127.0.0.0/8);
        @bypass_virus_checks_maps = (1);
        @bypass_spam_checks_maps = ({int(not spam)});
        $sa_configpath = $sa_siteconfigpath = '{home}/rules'; $sa_local_tests_only = 1;
        $sa_tag2_level_deflt = $sa_kill_level_deflt = 6.5;
        $final_spam_destiny = D_DISCARD;
        $enable_dkim_verification = {int(verifies)}; $enable_dkim_signing = {int(signs)}; {keys}
        $interface_policy{{'10026'}} = 'USERS';
        $policy_bank{{'USERS'}} = {{originating => 1, smtpd_discard_ehlo_keywords => ['8BITMIME']}};
        {more}
        1;
    """
    stack.programs.run(
        "amavis", "amavis", "amavisd -c <home>/amavis.conf foreground", 10026, settings
    )
