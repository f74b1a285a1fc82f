"""A damaged record of deliveries is set aside, and mail flows again."""


def test_the_bridge_starts_anew_and_doctor_says_so(lab, sender):
    host = lab.host("b.test", receives=True)
    host.bridge.stop()
    [path] = host.state_dir.rglob("idempotency.sqlite")
    path.write_bytes(bytes(path.stat().st_size))
    host.bridge.start()
    assert sender.deliver(host)[0] == ["accepted"]
    assert path.with_suffix(".sqlite.damaged").exists()
    assert "idempotency.sqlite was damaged" in host.cli("doctor").stdout
