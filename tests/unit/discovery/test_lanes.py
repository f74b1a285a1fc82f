from idmx_milter.discovery.lanes import Lanes
from idmx_milter.postfix.settings import names

LONG = [f"{start}.{'x' * 60}.{'y' * 60}.example.org" for start in ("a", "b")]


def test_long_names_fit_a_socket_address_and_stay_apart():
    first, second = map(names.lane, LONG)
    assert first != second
    assert (len(first), first[-12:]) == (107, ".example.org")


def test_the_links_name_their_domains_until_they_are_removed(tmp_path):
    (tmp_path / "idmx").mkdir()
    lanes = Lanes(tmp_path)
    for domain in ("kept.test", "gone.test", "kept.test", LONG[0]):
        lanes.add(domain)
    assert lanes.domains() == {"kept.test", "gone.test"}
    lanes.keep_only(["kept.test", LONG[0]])
    assert lanes.domains() == {"kept.test"}
    assert (tmp_path / names.lane(LONG[0])).resolve() == tmp_path / names.LMTP_SOCKET
