"""rspamd with all of Debian's rules, and with postfix-examples/rspamd."""

import re
import shutil

import pytest

from tests.lab import compose, new_tag
from tests.lab.client import Sender
from tests.lab.examples import EXAMPLES
from tests.lab.nameserver import ADDRESS as NAMESERVER
from tests.lab.opendkim import listens
from tests.lab.stacks.programs import Program

pytestmark = pytest.mark.xdist_group("rspamd")

PORT = 11332
PARTNER, CLIENT = "partner.test", "out.partner.test"
_OFF = "enabled = false;"


def run_rspamd(lab, host):
    home = host.directory / "rspamd"
    local = {
        "options.inc": f"""
            dns {{ nameserver = ["{NAMESERVER}"]; }}
            disable_hyperscan = true;
            url_tld = "{home}/local.d/suffixes";
        """,
        "suffixes": "test\n",
        "logging.inc": 'type = "console"; level = "notice";',
        "lang_detection.inc": f'languages = "{home}/languages";',
        "worker-proxy.inc": f"""
            bind_socket = "{host.address}:{PORT}";
            upstream "local" {{ self_scan = yes; }}
        """,
        "milter_headers.conf": 'use = ["x-spamd-result", "authentication-results"];',
        "actions.conf": "greylist = null; add_header = null; reject = 100;",
        "multimap.conf": (EXAMPLES / "rspamd/multimap.conf").read_text(),
        "idmx_partners.map": f"{PARTNER}\n",
        **dict.fromkeys(("worker-normal.inc", "worker-controller.inc", "fuzzy_check.conf"), _OFF),
    }
    for directory in ("local.d", "languages"):
        (home / directory).mkdir(parents=True)
    for name, text in local.items():
        (home / "local.d" / name).write_text(text)
    shutil.copy("/usr/share/rspamd/languages/en.json", home / "languages")
    shutil.copy(snippet := EXAMPLES / "rspamd/idmx.lua", home)
    (home / "rspamd.local.lua").write_text(re.search(r"dofile.*", snippet.read_text())[0])
    shutil.chown(home, "_rspamd")
    places = [f"--var={name}={home}" for name in ("LOCAL_CONFDIR", "DBDIR", "RUNDIR", "LOGDIR")]
    rspamd = Program(["rspamd", "-f", *places], host.directory / "rspamd.output", "_rspamd")
    lab.on_exit(rspamd.kill)
    rspamd.launch()
    rspamd.wait_until(lambda: listens(host.address, PORT))


@pytest.fixture(scope="module")
def host(lab):
    host = lab.host("scored.test", receives=True, start=False)
    run_rspamd(lab, host)
    host.postconf(smtpd_milters=f"inet:{host.address}:{PORT}", smtpd_tls_received_header="yes")
    host.start()
    return host


@pytest.fixture(scope="module")
def client(lab):
    address = lab.new_address(CLIENT)
    lab.dns.set(PARTNER, "MX", f"10 {CLIENT}.", publish=False)
    lab.dns.set(PARTNER, "TXT", '"v=spf1 mx -all"')
    return address


@pytest.fixture(scope="module")
def partner(lab):
    return Sender(lab, PARTNER)


def message(tag, fields=b""):
    """As a mail server passes it on, with the trace of its submission."""
    submitted = (
        f"Received: from laptop (unknown [203.0.113.50]) by {CLIENT} (Postfix) with ESMTPSA id 1;"
        " Fri, 1 Jan 2027 07:00:00 +0000\r\n"
    )
    return fields + submitted.encode() + compose(f"alice@{PARTNER}", tag)


def by_smtp(host, client, fields=b""):
    with host.smtp(client) as session:
        session.local_hostname = CLIENT
        session.starttls()
        session.sendmail(
            f"alice@{PARTNER}", f"bob@{host.domain}", message(tag := new_tag(), fields)
        )
    return host.wait_for_mail(tag)[0]


def by_idmx(host, client, signer, **options):
    post = signer.post(host, message=message("<TAG>"), **options)
    assert signer.send(host, post, source=client).results == ["accepted"]
    return host.wait_for_mail(post.tag)[0]


def symbols(mail):
    """Each with its score and its options."""
    found = re.findall(r"(\w+)\((-?[\d.]+)\)\[(.*?)\]", mail.fields("X-Spamd-Result")[0])
    return {name: (float(score), options) for name, score, options in found}


def test_the_same_mail_scores_no_worse_than_by_smtp(host, client, partner):
    smtp, idmx = symbols(by_smtp(host, client)), symbols(by_idmx(host, client, partner))
    del idmx["IDMX_PARTNER"]
    assert "R_SPF_ALLOW" in smtp.keys() & idmx.keys()
    assert sum(score for score, _ in idmx.values()) <= sum(score for score, _ in smtp.values())


def test_rules_can_use_the_signing_domain(lab, host, client, partner):
    known = symbols(by_idmx(host, client, partner, sender=None))
    assert (known["IDMX_PASS"], known["IDMX_PARTNER"]) == ((0, PARTNER), (-3, PARTNER))
    other = symbols(by_idmx(host, client, Sender(lab, "unknown.test")))
    assert other["IDMX_PASS"] == (0, "unknown.test")
    assert "IDMX_PARTNER" not in other


def test_smtp_mail_cannot_pose_as_idmx_mail(host, client, partner):
    [trace] = [f for f in by_idmx(host, client, partner).fields("Received") if "with IDMX" in f]
    posing = symbols(by_smtp(host, client, f"Received: {trace}\r\n".encode()))
    assert posing
    assert not [name for name in posing if name.startswith("IDMX")]


def test_the_result_survives_though_rspamd_removes_all_but_its_own(host, client, partner):
    ours, its = by_idmx(host, client, partner).fields("Authentication-Results")
    assert ours == f"{host.idmx_host}; idmx=pass header.d={PARTNER} header.s=s1"
    assert "spf=pass" in its
