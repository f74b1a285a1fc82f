from idmx_milter.outbound.lmtp.lanes import LaneSweeper, make_lanes
from idmx_milter.postfix.settings import names


def test_long_names_fit_a_socket_address_and_stay_apart():
    domains = [f"{start}.{'x' * 60}.{'y' * 60}.example.org" for start in ("a", "b")]
    first, second = map(names.lane, domains)
    assert first != second
    assert (len(first), first[-12:]) == (107, ".example.org")


def test_an_unused_link_goes_at_the_second_sweep(tmp_path):
    def present():
        return {link.name for link in (tmp_path / names.LANES).iterdir()}

    (numbered := tmp_path / "idmx/lane").mkdir(parents=True)
    make_lanes(tmp_path, ["kept.test", "gone.test", "back.test"])
    sweeper = LaneSweeper(tmp_path)
    sweeper.sweep(["kept.test"])
    assert present() == {"0", "kept.test", "gone.test", "back.test"}
    assert numbered.exists()
    sweeper.spare(["back.test"])
    sweeper.sweep(["kept.test"])
    assert present() == {"0", "kept.test", "back.test"}
    assert not numbered.exists()
