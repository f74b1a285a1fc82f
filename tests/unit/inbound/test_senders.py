from idmx_milter.inbound.senders import MOST_SENDERS, Senders, read_senders


def test_invented_domains_neither_grow_the_counts_nor_push_a_real_one_out(tmp_path):
    senders = Senders(tmp_path)
    for _ in range(2):
        senders.count("partner.test", accepted=True)
    for number in range(3 * MOST_SENDERS):
        senders.count(f"{number}.spam.test", accepted=number % 2 == 0)
    senders.save()
    restarted = Senders(tmp_path)
    restarted.count("partner.test", accepted=False)
    restarted.save()
    counts = read_senders(tmp_path)
    assert len(counts) <= MOST_SENDERS
    name, busiest = next(iter(counts.items()))
    assert (name, busiest.accepted, busiest.refused) == ("partner.test", 2, 1)
