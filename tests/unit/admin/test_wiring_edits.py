"""What `setup` writes for sending, and that it all comes out again."""

from pathlib import Path

import pytest

from idmx_milter.admin.wiring import edits
from idmx_milter.admin.wiring.edits import Files, SetupRecord
from idmx_milter.config.load import parse_config
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.postfix.settings.values import Settings

CONFIG = parse_config('[signing."a.test"]', Path("config.toml"))
DEFAULTS = {
    "default_transport": "smtp",
    "queue_service_name": "qmgr",
    "rewrite_service_name": "rewrite",
    "showq_service_name": "showq",
}
MASTER = {
    "smtpd": "smtp inet n - y - - smtpd",
    "qmgr": "qmgr unix n - n 300 1 qmgr",
    "rewrite": "rewrite unix - - y - - trivial-rewrite",
    "smtp": "smtp unix - - y - - smtp",
    "showq": "showq unix n - y - - showq",
}
NO_RECORD = SetupRecord({}, {})


def wired(main=None, **master):
    plain = Files(main or {}, tuple(map(Service.parse, (MASTER | master).values())))
    return plain, edits.wire(plain, Settings(DEFAULTS | plain.main, plain.services), CONFIG, "")


def service(files, name):
    [found] = [each for each in files.services if each.name == name]
    return found


def test_only_the_queue_managers_resolver_names_our_table():
    _, files = wired({"transport_maps": "hash:/t"})
    assert (files.main["transport_maps"], files.main["idmx_routes"]) == ("hash:/t,$idmx_routes", "")
    assert service(files, "qmgr").options == {"rewrite_service_name": "idmx-rewrite"}
    assert [s.name for s in files.services if "memcache:" in str(s)] == ["idmx-rewrite"]
    assert "memcache" not in " ".join(files.main.values())
    assert service(files, "idmx-rewrite").options["idmx_policy_backup"] == "inline:{-=-}"


def test_probes_and_lists_of_domains_do_not_see_our_routes():
    _, files = wired({"transport_maps": "hash:/t", "relay_domains": "x.test ${transport_maps}"})
    assert files.main["address_verify_transport_maps"].endswith("static::}}}, $transport_maps")
    assert files.main["relay_domains"] == "x.test hash:/t"


OWN_RESOLVER = {
    "qmgr": "qmgr fifo n - n 300 1 oqmgr -o rewrite_service_name=mine",
    "mine": "mine unix - - n - - trivial-rewrite -o transport_maps=hash:/mine -o relayhost=r.test",
}


def test_a_resolver_of_the_operators_is_the_one_that_is_copied():
    _, files = wired(**OWN_RESOLVER)
    copy = service(files, service(files, "qmgr").options["rewrite_service_name"])
    assert copy.fields[4] == "n"
    assert copy.options["transport_maps"] == "hash:/mine,$idmx_routes"
    assert copy.options["relayhost"] == "r.test"


@pytest.mark.parametrize("master", [{}, OWN_RESOLVER])
def test_undoing_restores_all_and_spares_parameters_that_only_look_like_ours(master):
    main = {"idmx_partner_rules": "permit", "smtpd_restriction_classes": "idmx_partner_rules"}
    plain, files = wired(main, **master)
    assert edits.unwire(files, edits.record_of(plain, files)) == plain
    assert edits.unwire(files, NO_RECORD).main["idmx_partner_rules"] == "permit"
    assert edits.unwire(files, NO_RECORD).services == plain.services


@pytest.mark.parametrize(
    "earlier",
    [
        "pipemap:{lmdb:/var/lib/postfix-idmx/routes,socketmap:unix:idmx/policy:idmx}",
        "pipemap:{lmdb:/s/routes,unionmap:{pipemap:{inline:{-=-},lmdb:idmx/restart},"
        "socketmap:unix:idmx/policy:idmx}}",
    ],
)
def test_the_tables_of_earlier_releases_come_out_of_a_list_that_was_edited(earlier):
    main = {
        "transport_maps": f"hash:/new, {earlier}",
        "rbl_reply_maps": "hash:/r,pipemap:{inline:{-=-},lmdb:idmx/restart}",
    }
    unwired = edits.unwire(Files(main, ()), NO_RECORD)
    assert unwired.main == {"transport_maps": "hash:/new", "rbl_reply_maps": "hash:/r"}
