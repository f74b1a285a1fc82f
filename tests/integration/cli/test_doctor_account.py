"""Holds `doctor` to account: in each set-up real mail is sent, and its fate is the judge.

`doctor` must report an error if the mail suffers, and must report none if it does not.
"""

import email.utils
import itertools
import smtplib
import time

import dns.message
import dns.query
import pytest

from tests.integration.cli.breakage import Breakage, issue_by_intermediate
from tests.lab import answers, nameserver, wait_for
from tests.lab.ca import Authority
from tests.lab.client import Sender
from tests.lab.lab import OUTSIDE

LARGE = (b"x" * 998 + b"\r\n") * 1500
BEHIND_PROXY = {
    "listen": "127.0.0.1:8080",
    "tls": False,
    "trusted_proxies": ["127.0.0.1"],
    "certificate": None,
    "private_key": None,
}


def look_up(name, kind):
    answer = dns.query.udp(dns.message.make_query(name, kind), nameserver.ADDRESS, 30).answer
    return list(answer[0]) if answer else []


class World:
    """Two hosts that receive, one of them behind nginx, and one that sends."""

    def __init__(self, lab):
        self.lab = lab
        self.plain = lab.host("plain.test", catch_all=True)
        self.direct = lab.host("direct.test", receives=True)
        self.proxied = lab.host("proxied.test", receives=True, config={"inbound": BEHIND_PROXY})
        self.sending = lab.host("a.test", sends=True)
        self.peer = Sender(lab, "peer.test")
        self.spare = lab.new_address("spare.test")
        self._numbers = itertools.count()
        lab.dns.publish()

    def idmx_arrives(self, host):
        """A large message, at the address and port that DNS gives, and past no gateway."""
        [record] = look_up(f"_idmx.{host.domain}", "SVCB")
        port = record.params[3].port if record.params else 443
        target = str(record.target)[:-1]
        post = self.peer.post(host, text=LARGE, headers={":authority": target})
        try:
            address = look_up(target, "A")[0].address
            response = self.peer.send(host, post, address=address, port=port)
        except (OSError, IndexError):
            return False
        if response.status != 200 or b'"accepted"' not in response.body:
            return False
        host.wait_for_mail(post.tag)
        exchangers = [look_up(mx.exchange, "A")[0].address for mx in look_up(host.domain, "MX")]
        return host.address in exchangers

    def smtp_arrives(self, host):
        try:
            tag = host.send(f"bob@{host.domain}", sender="carol@peer.test", source=OUTSIDE)
        except smtplib.SMTPException:
            return False
        return bool(host.wait_for_mail(tag))

    def new_receiver(self, *script, **options):
        return self.lab.receiver(f"d{next(self._numbers)}.test", *script, mx=self.plain, **options)

    def leaves(self, change, receiver):
        """Whether our mail gets there at the first attempt, by whatever way."""
        host = self.sending
        change.callback(self.keep_on_smtp, receiver)
        try:
            tag = host.send(f"bob@{receiver.domain}")
        except smtplib.SMTPException:
            return False
        wait_for(lambda: host.queue_is_empty() or host.log_lines(receiver.domain, "=deferred"))
        if not host.queue_is_empty():
            return False
        self.plain.drain()
        return not host.mail(tag) and bool(receiver.posts_of(tag) or self.plain.mail(tag))

    def keep_on_smtp(self, receiver):
        """So that no later case is judged by this one's receiver."""
        host = self.sending
        host.tool("postsuper", "-d", "ALL")
        never = [*host.config["outbound"].get("never", ()), receiver.domain]
        host.configure(outbound={"never": never})

    def foreign_pair(self, host):
        (directory := host.directory / "foreign").mkdir(exist_ok=True)
        return Authority(directory).issue(directory / "tls", host.idmx_host)

    def serve(self, change, pair):
        """Has the bridge of `direct` serve this certificate."""
        bridge = self.direct.bridge
        change.callback(lambda: (bridge.kill(), bridge.start()))
        for path, content in zip(self.direct.certificate, pair, strict=True):
            change.file(path, content.read_bytes())
        bridge.kill()
        bridge.start()


@pytest.fixture(scope="module")
def world(lab):
    return World(lab)


# Each case returns the host, and whether real mail fared well. One that is meant to be broken
# names the words that doctor must say.
CASES = []


def case(words):
    def add(function):
        CASES.append(pytest.param(function, words, id=function.__name__))
        return function

    return add


healthy = case(None)


def both_ways(world, host):
    return host, world.idmx_arrives(host) and world.smtp_arrives(host)


@healthy
def a_plain_receiver(world, change):
    return both_ways(world, world.direct)


@healthy
def the_example_proxy(world, change):
    change.nginx(world.proxied)
    return both_ways(world, world.proxied)


@healthy
def an_ipv6_address_without_a_route(world, change):
    change.dns("idmx.direct.test", "AAAA", "2001:db8:ffff::1")
    return both_ways(world, world.direct)


@healthy
def an_mx_under_another_name_with_a_backup_elsewhere(world, change):
    change.dns("mail.direct.test", "A", world.direct.address)
    change.dns("direct.test", "MX", "10 mail.direct.test.", "20 spare.test.")
    return both_ways(world, world.direct)


@healthy
def a_port_that_refuses_this_hosts_own_greeting(world, change):
    rule = "check_helo_access inline:{mx.a.test=REJECT}, reject_non_fqdn_recipient"
    change.postfix(world.sending, smtpd_helo_restrictions=rule)
    return world.sending, world.smtp_arrives(world.sending)


@case("senders fail")
def a_certificate_of_no_public_authority(world, change):
    world.serve(change, world.foreign_pair(world.direct))
    return both_ways(world, world.direct)


@case("senders fail")
def a_leaf_without_its_chain(world, change):
    root, _, *pair = issue_by_intermediate(world.proxied.directory / "chain", "idmx.proxied.test")
    change.file(world.lab.ca.certificate, world.lab.ca.certificate.read_bytes() + root.read_bytes())
    change.nginx(world.proxied, pair=pair)
    return both_ways(world, world.proxied)


@case("senders fail")
def a_certificate_for_another_name(world, change):
    change.nginx(world.proxied, pair=world.direct.certificate)
    return both_ways(world, world.proxied)


@case("senders fail")
def an_expired_certificate_at_the_proxy(world, change):
    pair = world.lab.ca.issue(world.proxied.directory / "old", "idmx.proxied.test", days=-1)
    change.nginx(world.proxied, pair=pair)
    return both_ways(world, world.proxied)


@case("does not lead to the bridge: HTTP 404")
def a_proxy_that_answers_404(world, change):
    change.nginx(world.proxied, "grpc_pass 127.0.0.1:8080;", "return 404;")
    return both_ways(world, world.proxied)


@case("does not lead to the bridge: HTTP 200")
def a_maintenance_page(world, change):
    change.nginx(world.proxied, "grpc_pass 127.0.0.1:8080;", "return 200 'Back soon';")
    return both_ways(world, world.proxied)


@case("does not lead to the bridge: HTTP 308")
def a_redirect_for_every_path(world, change):
    change.nginx(world.proxied, "grpc_pass 127.0.0.1:8080;", "return 308 https://www.test/;")
    return both_ways(world, world.proxied)


@case("would refuse every message: HTTP 403")
def a_proxy_that_allows_only_get(world, change):
    change.nginx(world.proxied, "grpc_read_timeout 10m;", "limit_except GET { deny all; }")
    return both_ways(world, world.proxied)


@case("client_max_body_size")
def a_proxy_with_the_default_limit_on_bodies(world, change):
    change.nginx(world.proxied, "client_max_body_size 0;", "")
    return both_ways(world, world.proxied)


@case("pass Host on unchanged")
def a_proxy_that_changes_the_host(world, change):
    change.nginx(world.proxied, "Host $http_host", "Host localhost")
    return both_ways(world, world.proxied)


@case("only from its proxy")
def a_proxy_that_hides_the_client(world, change):
    change.nginx(world.proxied, "grpc_set_header X-Forwarded-For $remote_addr;", "")
    return both_ways(world, world.proxied)


@case("connect to idmx.proxied.test")
def a_proxy_that_is_down(world, change):
    return both_ways(world, world.proxied)


@case("leads to idmx.direct.test:8443")
def a_record_that_names_a_dead_port(world, change):
    change.dns("_idmx.direct.test", "SVCB", "1 idmx.direct.test. port=8443")
    return both_ways(world, world.direct)


@case("inbound.listen")
def a_name_that_leads_to_the_old_server(world, change):
    change.dns("idmx.direct.test", "A", world.spare)
    return both_ways(world, world.direct)


@case("has no address")
def a_name_without_an_address(world, change):
    change.dns("idmx.direct.test", "A")
    return both_ways(world, world.direct)


@case("bypasses the domain's MX spare.test")
def a_record_that_bypasses_a_gateway(world, change):
    change.dns("direct.test", "MX", "10 spare.test.")
    return both_ways(world, world.direct)


@case("idmx-in")
def a_rule_added_to_port_25_after_setup(world, change):
    change.postfix(world.direct, "smtp/inet/smtpd_helo_restrictions=reject_invalid_helo_hostname")
    return both_ways(world, world.direct)


@case("message_size_limit")
def a_size_limit_lowered_after_setup(world, change):
    change.postfix(world.direct, message_size_limit="1000000")
    return both_ways(world, world.direct)


@case("451 4.3.")
def a_table_that_smtpd_cannot_open(world, change):
    change.postfix(world.sending, smtpd_client_restrictions="check_client_access texthash:/none")
    return world.sending, world.smtp_arrives(world.sending)


@case("451 4.7.1")
def a_dead_milter_of_the_operators(world, change):
    change.postfix(world.sending, smtpd_milters="inet:127.0.0.1:1, $idmx_milter")
    return world.sending, world.smtp_arrives(world.sending)


@healthy
def a_plain_sender(world, change):
    change.dns("a.test", "TXT", '"v=spf1 mx -all"')
    return world.sending, world.leaves(change, world.new_receiver())


@case("allow outgoing connections to port 443")
def https_that_does_not_get_out(world, change):
    return world.sending, world.leaves(change, world.new_receiver(up=False))


@case("allow outgoing connections to port 4443")
def a_peer_whose_record_names_a_dead_port(world, change):
    receiver = world.new_receiver()
    change.dns(f"_idmx.{receiver.domain}", "SVCB", f"1 {receiver.name}. port=4443")
    return world.sending, world.leaves(change, receiver)


@case("NTP")
def a_clock_that_is_far_off(world, change):
    dated = answers.capabilities({"date": email.utils.formatdate(time.time() + 3600, usegmt=True)})
    return world.sending, world.leaves(change, world.new_receiver(capabilities=dated))


@healthy
def a_peer_that_is_down_but_is_kept_on_smtp(world, change):
    receiver = world.new_receiver(up=False)
    world.keep_on_smtp(receiver)
    return world.sending, world.leaves(change, receiver)


def past_the_relay(world, change, allowed):
    """To a receiver that enforces an SPF record of the form `ip4:ADDRESS -all`."""
    host = world.sending

    async def enforce(exchange):
        client = exchange.connection.transport.get_extra_info("peername")[0]
        listed = f"ip4:{client} " in str(look_up("a.test", "TXT")[0])
        await (answers.accept if listed else answers.each("rejected", "policy_rejected"))(exchange)

    receiver = world.new_receiver(enforce)
    change.callback(world.keep_on_smtp, receiver)
    change.dns("a.test", "TXT", f'"v=spf1 ip4:{allowed} -all"')
    change.postfix(host, relayhost=f"[{world.plain.address}]")
    change.callback(host.configure, outbound={"override_relayhost": None})
    host.configure(outbound={"override_relayhost": True})
    wait_for(lambda: host.cli_json("discover", receiver.domain)[0]["route"] == "idmx")
    return host, world.leaves(change, receiver)


@healthy
def spf_that_allows_this_host_besides_the_relay(world, change):
    return past_the_relay(world, change, f"{world.plain.address} ip4:{world.sending.address}")


@case("gives 'fail' for")
def spf_that_allows_only_the_relay(world, change):
    return past_the_relay(world, change, world.plain.address)


@case("outbound.strangers")
def a_gateway_in_mynetworks(world, change):
    host, receiver = world.sending, world.new_receiver()
    change.callback(world.keep_on_smtp, receiver)
    change.dns("a.test", "MX", "10 spare.test.")
    change.postfix(host, mynetworks=f"127.0.0.0/8 {world.spare}")
    tag = host.send(f"bob@{receiver.domain}", sender="ceo@a.test", source=world.spare)
    host.drain()
    return host, not receiver.posts_of(tag)  # a forgery, signed as ours


@pytest.mark.parametrize(("arrange", "words"), CASES)
def test_doctor_reports_an_error_just_when_mail_suffers(world, arrange, words):
    with Breakage(world.lab) as change:
        host, fared_well = arrange(world, change)
        report = host.cli_json("doctor")
    errors = [f"{f['message']} {f['mend']}" for f in report["findings"] if f["level"] == "error"]
    assert report["ok"] == fared_well, errors
    assert fared_well == (words is None), "the set-up is not what its name says"
    assert fared_well or words in "\n".join(errors)
