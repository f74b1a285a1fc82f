"""Postfix's files as people write them."""

import os
import shutil
import subprocess

import pytest

from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.networks import Networks
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from tests.lab.scene import MILTER, Scene


@pytest.fixture(scope="module")
def bare(lab):
    return lab.host("bare.test", sends=True, receives=True, start=False)


@pytest.fixture
def host(bare):
    """Neither set up nor running."""
    before = texts(bare)
    yield bare
    (bare.config_dir / "idmx-setup.json").unlink(missing_ok=True)
    for name, text in before.items():
        (bare.config_dir / name).unlink()
        (bare.config_dir / name).write_bytes(text)
    bare._age_main_cf()


def texts(host):
    return {name: (host.config_dir / name).read_bytes() for name in ("main.cf", "master.cf")}


def append(host, name, text):
    with (host.config_dir / name).open("ab") as file:
        file.write(text)
    host._age_main_cf()


def snapshot(host):
    return PostfixSnapshot(Postfix(host.config_dir))


@pytest.mark.parametrize("name", [b"smtp", b"25"])
def test_the_last_entry_for_a_socket_counts(host, name):
    append(host, "master.cf", name + b" inet n - y - - smtpd -o content_filter=scan:\n")
    append(host, "master.cf", b"smtp unix - - y - - smtp -o smtp_helo_name=second.test\n")
    before = texts(host)
    host.cli("setup")
    assert host.postconf("-Ph", "idmx-in/unix/content_filter") == "scan:"
    assert host.postconf("-Ph", "idmx-smtp/unix/smtp_helo_name") == "second.test"
    assert snapshot(host).smtp["smtp_helo_name"] == "second.test"
    host.cli("setup", "--undo")
    assert texts(host) == before


def test_a_name_is_expanded_as_each_service_sees_it(host):
    append(host, "main.cf", b"f =\ng = ${f?{$f$$x}:{none}}\ncontent_filter = $g\n")
    append(host, "master.cf", b"587 inet n - y - - smtpd -of=discard: -o relayhost=$g\n")
    append(host, "master.cf", b"tidy unix n - y - 0 cleanup -o header_checks=static:HOLD\n")
    settings = snapshot(host).settings
    *_, smtpd, cleanup = map(settings.seen_by, settings.services)
    assert smtpd["content_filter"] == smtpd["relayhost"] == "discard:$x"
    assert cleanup["content_filter"] == settings["content_filter"] == "none"
    assert cleanup["mime_header_checks"] == "static:HOLD"  # by its default


def test_a_comment_in_mynetworks_is_no_network():
    networks = Networks(["127.0.0.0/8", "#", "203.0.113.99"], lookup=None)
    assert (networks.trusts("127.0.0.1"), networks.trusts("203.0.113.99")) == (True, False)


def test_setup_and_undo_keep_all_that_is_the_operators(host):
    append(host, "main.cf", b"# caf\xe9\nsmall = 1000000\nmessage_size_limit = $small\n")
    append(host, "main.cf", b"smtpd_milters = unix:/caf\xe9\nrelay_domains =\n# why\n  x.test")
    real = host.directory / "main.cf.real"
    (host.config_dir / "main.cf").rename(real)
    (host.config_dir / "main.cf").symlink_to(real)
    shutil.chown(real, group="postfix")
    real.chmod(0o640)
    before = texts(host)
    assert r"unix:/caf\udce9,$idmx_milter" in host.cli("setup").stdout
    assert host.postconf("-h", "relay_domains", "message_size_limit") == "x.test\n28311552"
    assert "nothing changed" in host.cli("setup").stdout
    host.cli("setup", "--undo")
    assert texts(host) == before | {"main.cf": before["main.cf"] + b"\n"}
    assert (host.config_dir / "main.cf").is_symlink()
    assert (real.group(), real.stat().st_mode & 0o777) == ("postfix", 0o640)


def test_a_proxied_table_inside_another_is_opened_directly(host):
    table = host.table("inner", "key proxy:value")
    nested = f"proxy:unionmap:{{proxy:{table}, pipemap:{{proxy:{table}, static:proxy:x}}}}"
    assert snapshot(host).lookup([nested], ["key"]) == {"key": "proxy:value,proxy:x"}


@pytest.mark.parametrize("suffix", [".db", ".lmdb", ".cdb"])
def test_an_edit_is_noticed_in_whichever_file_serves_a_table(host, suffix):
    host.postconf(transport_maps=f"unionmap:{{proxy:hash:{host.directory}/routes}}")
    seen = snapshot(host)
    assert seen.is_current()
    (host.directory / f"routes{suffix}").touch()
    assert not seen.is_current()


@pytest.mark.parametrize(
    ("main", "bound"),
    [
        ({"smtp_bind_address": "192.0.2.200"}, []),
        ({"smtp_bind_address": "192.0.2.200", "smtp_bind_address_enforce": "yes"}, ["192.0.2.200"]),
        ({"smtp_bind_address": "[127.0.0.5]"}, ["127.0.0.5"]),
        ({"inet_interfaces": "$myhostname"}, ["ADDRESS"]),
        ({"inet_interfaces": "ADDRESS, $myhostname"}, ["ADDRESS"]),
        ({"inet_interfaces": "ADDRESS, localhost"}, []),
    ],
)
def test_the_source_address_is_the_one_that_postfix_would_use(lab, host, main, bound):
    lab.dns.publish()
    host.postconf(**{name: value.replace("ADDRESS", host.address) for name, value in main.items()})
    expected = tuple(address.replace("ADDRESS", host.address) for address in bound)
    assert snapshot(host).source_addresses == expected


@pytest.fixture(scope="module")
def scene(lab):
    return Scene(lab)


def test_the_milter_does_not_deliver_past_a_filter_behind_a_name(scene):
    to = f"bob@{scene.routed_domain()}"
    with scene.changed("587 inet n - y - - smtpd -o f=discard:", content_filter="$f", f=""):
        assert scene.ways(scene.host.send(to, port=587)) == {}
        assert scene.way(to) == MILTER


def test_a_service_with_an_attached_option_works_on(scene):
    host = scene.host
    service = "587 inet n - y - - smtpd -ocontent_filter= -o smtpd_milters=unix:/none"
    main = {"content_filter": "discard:", "milter_default_action": "accept"}
    with scene.changed(service, **main):
        for arguments in ([], ["--undo"]):
            host.cli("setup", *arguments)
            assert ("idmx" in host.postconf("-M", "587")) == (not arguments)
            host.wait_for_mail(host.send("bob@a.test", port=587))


def test_setup_claims_no_reload_that_it_cannot_make(scene):
    host = scene.host
    with scene.changed(non_smtpd_milters=""):
        reloads = host.log().count("reload --")
        elsewhere = ["unshare", "--pid", "--fork", "--mount-proc", *host.command]
        command = [*elsewhere, "--config", os.fspath(host.config_file), "setup"]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert "wired, but this process cannot signal it" in printed
        assert host.log().count("reload --") == reloads
