"""Fixtures for the tests of deployment."""

import pytest

from pytorch import namespace


@pytest.fixture
def machine():
    """The wrapper that runs a command where loopback's ports and /var/lib are this test's alone."""
    with namespace.private_machine("mount -t tmpfs none /var/lib") as holder:
        yield namespace.wrapper(holder)
