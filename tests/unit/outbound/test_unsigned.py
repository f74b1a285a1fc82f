import pytest

from idmx_milter.outbound.notes import MOST_DOMAINS
from idmx_milter.outbound.unsigned import unsigned_domains, unsigned_log


def test_it_keeps_the_latest_domains_across_a_restart(tmp_path):
    log = unsigned_log(tmp_path)
    for number in range(MOST_DOMAINS + 5):
        log.note(f"d{number}.example", "no record")
    unsigned_log(tmp_path).forget(f"d{MOST_DOMAINS}.example")
    kept = [row.domain for row in unsigned_domains(tmp_path)]
    assert (len(kept), kept[0], kept[-1]) == (MOST_DOMAINS - 1, "d204.example", "d5.example")


@pytest.mark.parametrize("damage", ["", "{", "[1]", '[["a b", 1e99, "x"]]', '[["a", 1e99, 1]]'])
def test_a_damaged_file_is_started_afresh(tmp_path, damage):
    (tmp_path / "unsigned.json").write_text(damage)
    unsigned_log(tmp_path).note("a.example", "no record")
    assert [row.domain for row in unsigned_domains(tmp_path)] == ["a.example"]
