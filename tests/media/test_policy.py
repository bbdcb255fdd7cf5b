"""The rules for links and addresses, as pure functions. Nothing here connects."""

from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from infermux.core.errors import ConfigError, MediaNotAllowed
from infermux.media.links import WebLink, parse_link
from infermux.media.policy import MediaPolicy
from infermux.media.settings import MediaSettings

quick = settings(max_examples=50)
labels = st.text("abcxyz019-", max_size=6).map("n{}e".format)
names = st.lists(labels, min_size=1, max_size=3).map(".".join)


def policy(*domains, networks=()):
    return MediaPolicy(MediaSettings(allowed_domains=domains, allowed_networks=networks))


def passes(rules, link):
    try:
        rules.check_host(parse_link(link).host)
    except MediaNotAllowed:
        return False
    return True


def within(*networks):
    return st.one_of(st.ip_addresses(network=network) for network in networks)


def disguises(address):
    """An IPv4 address, and each way to carry it in an IPv6 one."""
    number = int(address)
    prefixes = ("::ffff:0:0", "::", "::ffff:0:0:0", "64:ff9b::", "2600::5efe:0:0")
    teredo = int(IPv6Address("2001:0:808:808::")) + (number ^ 0xFFFFFFFF)
    numbers = [int(IPv6Address(prefix)) + number for prefix in prefixes]
    return [address, *map(IPv6Address, [*numbers, teredo, 0x2002 << 112 | number << 80])]


@pytest.mark.parametrize(
    ("entry", "link", "allowed"),
    [
        (" Example.ORG. ", "HTTPS://EXAMPLE.org.:8443/a", True),
        ("example.org", "http://a.example.org", False),
        ("example.org", "http://example.org.evil.test", False),
        ("example.org", "http://evil.test#example.org", False),
        ("example.org", "http://evil.test?@example.org", False),
        ("*.example.org", "http://a.b.example.org", True),
        ("*.example.org", "http://example.org", False),
        ("*.example.org", "http://badexample.org", False),
        ("Bücher.example", "http://xn--bcher-kva.example", True),
        ("*.xn--bcher-kva.example", "http://a.BÜCHER.example", True),
        ("fass.example", "http://faß.example", False),
        ("my_host", "http://my_host/", True),
        ("ALL", "http://anything.test", True),
        ("all", "http://8.8.8.8", True),
        ("all", "http://127.0.0.1", False),
        ("all", "http://[::1]", False),
        ("2600:0::1", "http://[2600::0:1]", True),
    ],
)
def test_domains(entry, link, allowed):
    assert passes(policy(entry), link) == allowed


@pytest.mark.parametrize(
    "link",
    [
        *("", "a.png", "/tmp/a.png", "//a.test/", "ftp://a.test/", "http:a.test", "http:///a"),
        *("http://a.test:0", "http://a.test:65536", "http://a.test:x", "http://a.test:1:2"),
        *("http://2130706433", "http://0x7f.1", "http://127.1", "http://0177.0.0.1"),
        *("http://[::1", "http://[::1]x", "http://[fe80::1%25eth0]", "http://[1.2.3.4]"),
        *("http://a..test", "http://%61.test", "http://a b.test", "http://a.test\uff0fb.test"),
        *("http://@a.test", "file://a.test/a", "file:a", "file:///a%00", "file://" + "/a" * 3000),
        "http://a.test/" + "a" * 20_000,
    ],
    ids=lambda link: ascii(link[:30]),
)
def test_links_with_no_single_meaning(link):
    with pytest.raises(MediaNotAllowed):
        parse_link(link)


def test_what_a_link_is_parsed_to():
    link = parse_link("https://A.test/a b/é%2F?x=%2f&y=+#part")
    assert link == WebLink("https", "a.test", 443, "/a%20b/%C3%A9%2F", "x=%2f&y=+")
    assert link.follow("c?d") == WebLink("https", "a.test", 443, "/a%20b/c", "d")
    assert link.follow("//b.test:81") == WebLink("https", "b.test", 81, "/", "")
    file = Path("/a b").absolute()
    assert parse_link(file.as_uri().replace("file://", "FILE://localhost")) == file


@pytest.mark.parametrize(
    ("key", "entry", "words"),
    [
        ("allowed_domains", "https://example.org/?token", "URL"),
        ("allowed_domains", "example.org:443", "port"),
        *(("allowed_domains", e, "not a domain") for e in ("", "*", "a.*.b", ".a", "*.1.2.3.4")),
        *(("allowed_networks", e, "not a network") for e in ("10.0.0.0/33", "lan", "")),
        *(("allowed_networks", e, "link-local") for e in ("169.254.1.0/24", "fe80::/64")),
        ("allowed_networks", "::ffff:169.254.0.0/112", "link-local"),
        *(("allowed_local_paths", e, "absolute") for e in ("", "pictures")),
    ],
)
def test_malformed_entries(key, entry, words):
    good = {
        "allowed_domains": "a",
        "allowed_networks": "::1",
        "allowed_local_paths": str(Path.home()),
    }[key]
    with pytest.raises(ConfigError, match=rf"^media\.{key}\[1\]: .*{words}") as caught:
        MediaPolicy(MediaSettings(**{key: (good, entry)}))
    assert "token" not in str(caught.value)


def test_networks_are_read_leniently():
    rules = policy(networks=(" 192.168.1.7/24 ", "FD00::1/64", "::ffff:10.0.0.0/104"))
    assert all(rules.allows(ip_address(a)) for a in ("192.168.1.200", "fd00::2", "10.1.2.3"))
    assert not rules.allows(ip_address("192.168.2.1"))


def test_only_the_allowed_addresses_of_a_name_are_used():
    public, private = ip_address("8.8.8.8"), ip_address("10.0.0.1")
    assert policy().usable("a.test", [private, public]) == [public]
    with pytest.raises(MediaNotAllowed, match=r"'a\.test'.*10\.0\.0\.1.*media\.allowed_networks"):
        policy().usable("a.test", [private])


@quick
@given(names, names)
def test_a_name_is_allowed_only_by_itself_or_a_wildcard_above_it(name, other):
    assert not passes(policy(), f"http://{name}/")
    assert passes(policy(name.upper()), f"http://{other.title()}./") == (name == other)
    assert passes(policy(f"*.{name}"), f"http://{other}.{name}/")
    assert not passes(policy(f"*.{name}"), f"http://x{name}/")
    assert not passes(policy(name, f"*.{name}"), f"http://{name}.evil/{name}")


@quick
@given(names, st.sampled_from(["\\", "\x7f", "\x85", *map(chr, range(32))]), st.integers(0, 40))
def test_a_backslash_or_control_character_is_refused_anywhere(name, character, at):
    link = f"http://{name}/a?b#c"
    spoiled = link[:at] + character + link[at:]
    assert not passes(policy("all"), spoiled)
    with pytest.raises(MediaNotAllowed):
        parse_link(link).follow(spoiled)


@quick
@given(names, st.text("ab.:/?#@[]%; 1é", max_size=10))
def test_another_parser_finds_the_same_host(name, tail):
    if passes(policy("all"), text := f"http://{name}{tail}".strip()):
        link, other = parse_link(text), URL(text)
        assert (link.host, link.port) == (other.raw_host.removesuffix("."), other.port)


@quick
@given(within("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/11"))
def test_private_ipv4_needs_its_network_in_any_form(address):
    for form in disguises(address):
        assert not policy(networks=("2000::/3", "::/96")).allows(form)
        assert policy(networks=(f"{address}/28",)).allows(form)


@quick
@given(
    within("::1/128", "fd12::/16", "fec0::/10", "64:ff9b:1::/48", "192.0.0.128/25", "240.0.0.0/5")
)
def test_other_reserved_ranges_are_not_public(address):
    assert not policy().allows(address)


@quick
@given(within("169.254.0.0/16", "fe80::/10", "0.0.0.0/9", "224.0.0.0/4", "fd00:ec2::254/128"))
def test_what_no_setting_allows(address):
    rules = policy("all", networks=("0.0.0.0/0", "::/0"))
    for form in disguises(address) if isinstance(address, IPv4Address) else [address]:
        # ::0.0.0.1 is the IPv6 loopback address.
        assert not rules.allows(form) or form == IPv6Address("::1")


@quick
@given(within("8.0.0.0/8", "93.0.0.0/8"))
def test_public_addresses_need_no_network(address):
    assert all(map(policy().allows, disguises(address)))
