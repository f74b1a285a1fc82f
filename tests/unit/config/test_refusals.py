"""A bad file gets one line with the file, the key and the likely mend."""

import contextlib

import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st

from idmx_milter.config.load import DEFAULT_PATH, MAX_FILE_SIZE, load_config, parse_config
from idmx_milter.runtime.errors import OperatorError

INBOUND = {
    "hostnames": '["idmx.a.example"]',
    "domains": '["a.example"]',
    "certificate": '"c"',
    "private_key": '"k"',
}
SIGNING = 'signing."a.example"'
BAD_VALUES = [
    ("state_dir", "5", "text in quotes"),
    ("state_dir", '"/var/my idmx"', "a path with a space"),
    ("postfix", '"/etc/postfix"', "written [postfix]"),
    ("postfix.config_dir", '""', "text in quotes"),
    ("postfix.config_dir", r'"/etc\u0000"', "one line of text"),
    ("signing", '"a.example"', '[signing."example.org"]'),
    (f"{SIGNING}.selector", '"s 1"', "such as 's1'"),
    (f"{SIGNING}.key", "true", "text in quotes"),
    (f"{SIGNING}.previous_selector", "1", "text in quotes"),
    ("outbound.mode", '"yes"', '"off" or "observe" or "on"'),
    ("outbound.mode", "true", '"off" or "observe" or "on"'),
    ("outbound.only", '"b.example"', "a list in brackets"),
    ("outbound.only", '["b.example, c.example"]', "not a domain name"),
    ("outbound.never", '["*.b.example"]', "name each domain in full"),
    ("outbound.never", '[".b.example"]', "name each domain in full"),
    ("outbound.percent", "101", "from 0 to 100"),
    ("outbound.percent", '"50"', "without quotes"),
    ("outbound.percent", "true", "whole number"),
    ("outbound.direct", '"on"', '"auto" or "off"'),
    ("outbound.override_relayhost", '"no"', "true or false"),
    ("outbound.allow_networks", '["10.0.0.0/33"]', '"10.0.0.0/8"'),
    ("outbound.ca_file", "[]", "text in quotes"),
    ("outbound.fallback_window", "7200", "with a unit"),
    ("outbound.fallback_window", "02:00:00", "with a unit"),
    ("outbound.fallback_window", '"59m"', '"1h" to "4h"'),
    ("outbound.fallback_window", '"5h"', '"1h" to "4h"'),
    ("inbound.listen", '"443"', '"[::]:443"'),
    ("inbound.listen", '"[::]:65536"', '"[::]:443"'),
    ("inbound.listen", '"unix:bridge"', "a full path"),
    ("inbound.listen", '"unix:/run/bridge"', "needs tls = false"),
    ("inbound.tls", '"off"', "true or false"),
    ("inbound.store", '"redis+cluster://host"', "Redis Cluster is not supported"),
    ("inbound.store_persistence", '"none"', '"aof" or "replicas"'),
    ("inbound.store_mib", "0", "whole number from 1"),
    ("inbound.rejections_per_minute", "0", "whole number from 1"),
    ("inbound.max_message_size", "26214399", "whole number from 26214400"),
    ("inbound.max_recipients", "99", "whole number from 100 to 1000"),
    ("inbound.hostnames", "[]", "at least one"),
    ("inbound.hostnames", '["https://idmx.a.example"]', "not a URL"),
    ("inbound.hostnames", '["idmx.a.example:https"]', "not a port"),
    ("inbound.domains", "[]", "at least one"),
    ("inbound.domains", '["bob@a.example"]', "not a domain name"),
    ("inbound.certificate", "1", "text in quotes"),
    ("inbound.private_key", "1", "text in quotes"),
    ("inbound.inject", '"lmtp"', '"smtpd" or "sendmail"'),
    ("inbound.store", '"sqlite"', "redis://"),
    ("inbound.trusted_proxies", '["proxy.example"]', "not a network"),
    ("inbound.abuse_contact", '"https://a.example/abuse"', "one address"),
    ("inbound.pin_max_age", '"400d"', "a year at most"),
    ("inbound.messages_per_minute", "0", "whole number from 1"),
    ("inbound.failures_per_minute", "0", "whole number from 1"),
    ("inbound.requests_in_flight", "0", "whole number from"),
    ("inbound.spool_mib", '"2G"', "whole number from"),
    ("inbound.body_timeout", '"0s"', "a second or longer"),
    ("metrics.listen", "9464", "an IP address and a port"),
    ("testing.first_retry", '"0s"', "longer than zero"),
    ("testing.fallback_window", '"soon"', "with a unit"),
    ("testing.give_up", '"-1s"', "with a unit"),
    ("testing.route_settle", "0", "with a unit"),
]


def file_with(key, value):
    """A good file but for one setting; None leaves that out."""
    settings = {f"inbound.{name}": good for name, good in INBOUND.items()} | {key: value}
    return "".join(f"{name} = {text}\n" for name, text in settings.items() if text is not None)


@pytest.mark.parametrize(("key", "value", "mend"), BAD_VALUES)
def test_a_bad_value(refusal, key, value, mend):
    message = refusal(file_with(key, value))
    assert message.startswith(f"{key}: ") and mend in message


@pytest.mark.parametrize(
    ("key", "mend"),
    [
        ("outbond", "did you mean 'outbound'?"),
        ("postfix.confdir", "did you mean 'config_dir'?"),
        (f"{SIGNING}.selecter", "did you mean 'selector'?"),
        ("outbound.precent", "did you mean 'percent'?"),
        ("outbound.xyzzy", "known here: "),
        ("inbound.injekt", "did you mean 'inject'?"),
        ("testing.giveup", "did you mean 'give_up'?"),
    ],
)
def test_an_unknown_key(refusal, key, mend):
    assert refusal(file_with(key, "1")).startswith(f"{key}: unknown setting; {mend}")


@pytest.mark.parametrize(
    ("settings", "key", "mend"),
    [
        ("trusted_proxies = ['127.0.0.1']", "listen", "expected loopback"),
        ("listen = '10.0.0.1:80'\ntrusted_proxies = ['10.0.0.2']", "listen", "expected loopback"),
        ("listen = '[::1]:80'", "trusted_proxies", "the proxy's loopback address"),
        ("listen = '[::1]:80'\ntrusted_proxies = ['10.0.0.2']", "trusted_proxies", "loopback"),
        ("listen = '/run/bridge'\ncertificate = 'c'", "certificate", "remove it"),
    ],
)
def test_mail_without_tls_stays_on_this_host(refusal, settings, key, mend):
    plain = "[inbound]\nhostnames = ['idmx.a.example']\ndomains = ['a.example']\ntls = false\n"
    message = refusal(plain + settings)
    assert message.startswith(f"inbound.{key}: ") and mend in message


@pytest.mark.parametrize("name", [name for name in INBOUND if name != "domains"])
def test_a_required_key_is_missing_or_misspelt(refusal, name):
    without = file_with(f"inbound.{name}", None)
    assert refusal(without) == f"inbound.{name}: is required"
    assert f"'{name[:-1]}' a misspelling" in refusal(f"{without}inbound.{name[:-1]} = 1")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[outbound]\nmode = 'on'\nMode = 'off'", "outbound.mode: is set twice"),
        ('[signing."a.example"]\n[signing."A.example."]', "a.example has two tables"),
        ('[signing."*.example"]', "name each domain in full"),
        ('[signing."a\\n.example"]', "one line of text"),
        ("[signing]\nselector = 's1'", '[signing."example.org"]'),
        (f"[{SIGNING}]\nprevious_key = 'k'", "previous_selector: is required with previous_key"),
        ("[[outbound]]", "written [outbound]"),
        ("[metrics]", "metrics.listen: is required"),
        ("[metrics]\nlisten = '[::1]:9464'\npath = '/'", "metrics.path: unknown setting"),
        ("[outbound]\nmode = on", "line 2"),
        pytest.param(
            file_with("inbound.pin_max_age", f'"{"9" * 400}d"'), "pin_max_age", id="forever"
        ),
        pytest.param("x = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("x = " + "9" * 5000, "not valid TOML", id="long number"),
        pytest.param("# ä".encode("latin-1"), "save it as UTF-8", id="Latin-1"),
        pytest.param("#" * (MAX_FILE_SIZE + 1), "larger than 4 MiB", id="huge"),
    ],
)
def test_a_bad_file(refusal, content, message):
    assert message in refusal(content)


def test_a_file_that_cannot_be_read(path):
    with pytest.raises(OperatorError, match="no such file; 'postfix-idmx setup' writes one"):
        load_config(path)
    with pytest.raises(OperatorError, match="Is a directory"):
        load_config(path.parent)


@pytest.mark.parametrize("store", ["postgres://me:hunter2@host", "me:hunter2@host:6379"])
def test_a_password_is_not_repeated(refusal, store):
    assert "hunter2" not in refusal(file_with("inbound.store", f'"{store}"'))


scalars = st.booleans() | st.integers() | st.floats() | st.dates() | st.text("a1.:/[]*@ ä%h")


@given(st.sampled_from([row[0] for row in BAD_VALUES]), scalars | st.lists(scalars, max_size=2))
def test_no_value_causes_anything_but_a_refusal(key, value):
    with contextlib.suppress(OperatorError):
        config = parse_config(file_with(key, tomlkit.item(value).as_string()), DEFAULT_PATH)
        assert config.state_dir.is_absolute()
