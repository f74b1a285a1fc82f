"""The bridge's Authentication-Results outlives a milter that removes it."""

from tests.lab import filters, wait_for

CHANGE_HEADERS = 0x10
REMOVE_THE_FIRST = b"m\0\0\0\1Authentication-Results\0"


def test_the_result_is_put_back_only_when_it_is_gone(lab, sender):
    host = lab.host("b.test", receives=True)
    keeper = host.queue_dir / "idmx-in/keeper"

    def results(milter):
        host.postconf(smtpd_milters=milter)
        host.bridge.stop()  # it would go on with its sessions for a second
        host.reload_postfix()
        host.bridge.start()
        with host.bridge.frozen():
            keeper.unlink()
            if not milter:
                keeper.mkdir()  # so that Postfix would complain if it called
        wait_for(keeper.exists)
        posts = [sender.post(host, text=b"x" * size + b"\r\n") for size in (1, 100_000)]
        assert [sender.send(host, post).results for post in posts] == [["accepted"]] * 2
        return [host.wait_for_mail(post.tag)[0].fields("Authentication-Results") for post in posts]

    true = [[f"{host.idmx_host}; idmx=pass header.d=a.test header.s=s1"]] * 2
    assert results(filters.start_milter(lab, CHANGE_HEADERS, REMOVE_THE_FIRST)) == true
    assert results(filters.start_milter(lab, CHANGE_HEADERS)) == true
    assert results("") == true
    assert not host.log_lines("warning")
