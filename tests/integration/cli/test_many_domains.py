"""[signing."*"] on a host whose domains are in names, a file, an indexed table and SQL."""

import contextlib
import re
import sqlite3
import tomllib

import pytest

from tests.lab import OUTSIDE, wait_for
from tests.lab.namespace import run
from tests.lab.scene import FALLBACK, SMTP, Scene

CHECKERS = (("named-checkzone", "test."), ("nsd-checkzone", "test."), ("kzonecheck", "-o", "test."))
ZONE_HEAD = "$TTL 300\ntest. IN SOA ns.example. lab.example. 1 1 1 1 1\ntest. IN NS ns.example.\n"


def sql(host, statement, *values):
    with contextlib.closing(sqlite3.connect(host.queue_dir / "domains.db")) as database, database:
        database.execute(statement, values)


@pytest.fixture(scope="module")
def scene(lab):
    scene = Scene(lab, start=False)
    host = scene.host
    sql(host, "CREATE TABLE domains (name TEXT)")
    query = "query = SELECT 1 FROM domains WHERE name = '%s'"
    database = host.table("domains.cf", f"dbpath = {host.queue_dir}/domains.db\n{query}", "sqlite")
    indexed = host.table("indexed", "indexed.test ok\nexcluded.test ok")
    aliases = host.table(
        "aliases", "aliased.test ok\nout@aliased.test bob@d0.peer.test\njohn.doe bob@a.test"
    )
    (host.config_dir / "vhost").write_text("# hosted\nFiled.Test\n")
    host.postconf("-X", "virtual_mailbox_domains")
    with (host.config_dir / "main.cf").open("a") as main:
        main.write(
            f"virtual_mailbox_domains = a.test,  !excluded.test\n\t{host.config_dir}/vhost,\n"
            f"    {indexed}, {database}\n"
            f"virtual_alias_maps =\n\t{aliases},\n\t{host.table('more', 'x@a.test bob@a.test')}\n"
            "relay_domains = relayed.test\n"
        )
    host.postconf("-F", "*/*/chroot=n")  # SQLite opens its file again
    host.lab.dns.set("relayed.test", "MX", "10 elsewhere.test.", f"20 {host.hostname}.")
    host.configure(signing=None)
    host.cli("setup")
    host.config = tomllib.loads(host.config_file.read_text())
    host.configure(**host.receiving_config())
    scene.printed = host.cli("setup").stdout
    host.publish_records(scene.printed)
    host.start(setup=False)
    host.wait_for_border()
    scene.to = f"bob@{scene.routed_domain()}"
    assert scene.to == "bob@d0.peer.test"  # where out@aliased.test leads
    return scene


def publish_alias(scene, domain):
    scene.lab.dns.set(f"s1._idmxkey.{domain}", "CNAME", "s1._idmxkey.a.test.")


def signer(scene, tag):
    """The domain that signed, or None if the message went by SMTP."""
    [way] = scene.ways(tag).values()
    assert way != SMTP  # it must have come to us
    if way == FALLBACK:
        return None
    [post] = scene.receiver.posts_of(tag)
    return re.search(r'keyid="s\d._idmxkey.([^"]+)"', post.headers["signature-input"])[1]


def signer_for(scene, domain):
    return signer(scene, scene.host.send(scene.to, sender=f"x@{domain}"))


def unsigned(scene):
    return [row["domain"] for row in scene.host.cli_json("status")["unsigned"]]


def test_setup_proposes_the_wildcard_and_prints_what_it_can_list(scene):
    assert list(scene.host.config["signing"]) == ["*"]
    listed = re.findall(r"(?m)^s1\._idmxkey\.(\S+)\. IN TXT", scene.printed)
    assert sorted(listed) == ["a.test", "aliased.test", "filed.test", "indexed.test"]
    assert "nothing changed" in scene.host.cli("setup").stdout
    findings = scene.host.cli_json("doctor")["findings"]
    faults = [f for f in findings if f["level"] in ("error", "warning")]
    assert [fault for fault in faults if fault["topic"] != "config"] == []


@pytest.mark.parametrize("domain", ["a.test", "aliased.test", "filed.test", "indexed.test"])
def test_a_hosted_domain_is_signed_for_users_and_never_for_strangers(scene, domain):
    assert signer_for(scene, domain) == domain
    forged = scene.host.send("out@aliased.test", sender=f"ceo@{domain}", source=OUTSIDE)
    assert signer(scene, forged) is None
    assert scene.only_copy(forged).fields("X-IDMX-Outside") == ["forwardable"]


@pytest.mark.parametrize("domain", ["foreign.test", "excluded.test", "sub.a.test"])
def test_a_domain_that_is_not_hosted_is_not_signed_although_it_publishes_the_key(scene, domain):
    publish_alias(scene, domain)
    assert signer_for(scene, domain) is None
    assert domain not in unsigned(scene)
    assert scene.host.cli("key", "show", domain, check=False).returncode == 1


def test_a_backup_mx_signs_only_its_own_mail_and_only_with_a_published_key(scene):
    def listed():
        return "relayed.test" in [k["domain"] for k in scene.host.cli_json("key", "show")["keys"]]

    assert not listed()
    assert signer_for(scene, "relayed.test") is None
    assert listed()  # it sends for the domain
    publish_alias(scene, "relayed.test")
    wait_for(lambda: signer_for(scene, "relayed.test") == "relayed.test")
    wait_for(lambda: "relayed.test" not in unsigned(scene))
    assert listed()
    forged = scene.host.send("out@aliased.test", sender="ceo@relayed.test", source=OUTSIDE)
    assert signer(scene, forged) is None


def test_a_domain_in_the_database_needs_only_its_record(scene):
    sql(scene.host, "INSERT INTO domains VALUES ('new.test')")
    forged = scene.host.send("out@aliased.test", sender="ceo@new.test", source=OUTSIDE)
    assert signer(scene, forged) is None
    assert not scene.host.log_lines("_idmxkey.new.test")  # a stranger causes no lookup
    assert "new.test" not in unsigned(scene)

    assert signer_for(scene, "new.test") is None
    assert re.search(r"\n  new.test .* no IDMX key record", scene.host.cli("status").stdout)
    [key] = scene.host.cli_json("key", "show", "new.test")["keys"]
    assert (key["name"], key["published"]) == ("s1._idmxkey.new.test", False)
    publish_alias(scene, "new.test")
    wait_for(lambda: signer_for(scene, "new.test") == "new.test")
    assert "new.test" not in unsigned(scene)


@pytest.mark.parametrize("command", [("setup",), ("key", "show")])
def test_zone_checkers_take_the_records_as_printed(scene, tmp_path, command):
    blocks = scene.host.cli(*command).stdout.split("\n\n")
    records = "\n".join(block for block in blocks if "_idmx" in block)
    assert records.count(" IN TXT ") >= 4 and (" IN SVCB " in records) == (command == ("setup",))
    zone = tmp_path / "zone"
    zone.write_text(f"{ZONE_HEAD}{records}\n")
    for checker in CHECKERS:
        run(*checker, zone)
    # An indented record may also load, but under the name of the line before.
    loaded = run("named-checkzone", "-qD", "-o", "-", "test.", zone)
    assert re.search(r"(?m)^s1\._idmxkey\.filed\.test\.\s+300 IN TXT", loaded)


def test_rotation_goes_domain_by_domain(scene):
    host = scene.host
    reloads = host.milter.output().count("reloaded")
    printed = host.cli("key", "rotate", "*").stdout
    wait_for(lambda: host.milter.output().count("reloaded") > reloads)
    host.publish_records(re.search(r"(?m)^s2\._idmxkey\.filed\.test.*", printed)[0])
    for domain, selector in (("filed.test", "s2"), ("indexed.test", "s1")):
        tag = host.send(scene.to, sender=f"x@{domain}")
        [post] = wait_for(lambda tag=tag: scene.receiver.posts_of(tag))
        assert f'"{selector}._idmxkey.{domain}"' in post.headers["signature-input"]
    assert "not finished" in host.cli("key", "rotate", "*", check=False).stderr


def test_revoking_the_shared_key_takes_it_from_every_domain(scene):
    host = scene.host
    assert "revoke '*'" in host.cli("key", "revoke", "a.test", check=False).stderr
    host.cli("key", "new", "indexed.test")  # which keeps the shared key as its previous one
    before = {key["name"] for key in host.cli_json("key", "show")["keys"]}
    printed = host.cli("key", "revoke", "*").stdout
    revoked = set(re.findall(r'(?m)^(\S+)\. IN TXT ".* p="$', printed))
    after = {key["name"] for key in host.cli_json("key", "show")["keys"]}
    assert before - revoked == before & after == {"own1._idmxkey.indexed.test"}
    assert len(after) == 4


def test_doctor_stays_on_one_screen_with_200_domains(lab):
    host = lab.host("crowd.test", receives=True, start=False)
    domains = [f"customer-{number}.test" for number in range(200)]
    listed = "".join(f"{domain} ok\n" for domain in domains)
    host.postconf(virtual_mailbox_domains=host.table("hosted", listed))
    host.cli("key", "new", "crowd.test")
    host.configure(
        signing={domain: {"key": "keys/crowd.test.s1.pem"} for domain in domains},
        inbound={"domains": domains},
    )
    records = host.cli("setup").stdout
    host.publish_records("\n".join(re.findall(r"(?m)^.*customer-1\d\..*$", records)))
    printed = host.cli("doctor", check=False).stdout
    about_domains = re.findall(r"(?m)^\w+ +(?:keys|svcb) .*", printed)
    assert len(about_domains) <= 9
    assert "DNS shows the keys of 10 of 200 domains" in printed
    assert printed.count("and 188 more like these") == 2
    keys = host.cli_json("key", "show")["keys"]
    assert (len(keys), sum(key["published"] for key in keys)) == (200, 10)
