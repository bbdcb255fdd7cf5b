"""Which hosts count as this machine."""

import pytest

from infermux.config.access import is_loopback


@pytest.mark.parametrize("host", ["127.0.0.2", "::1", "::ffff:127.0.0.1", "localhost"])
def test_loopback_addresses(host):
    assert is_loopback(host)
    assert not any(map(is_loopback, ["192.168.1.2", "127.0.0.1.example.org", "", None]))
