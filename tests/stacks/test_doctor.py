"""`doctor`'s trials meet postscreen, greylisting, proxies and filters, and find no fault."""


def test_a_healthy_stack_has_no_error(stack):
    findings = stack.cli_json("doctor")["findings"]
    assert [f for f in findings if f["level"] == "error"] == []
    assert {"ports", "endpoint"} <= {f["topic"] for f in findings if f["level"] != "warning"}
