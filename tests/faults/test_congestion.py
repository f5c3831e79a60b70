"""Gradients and weights cross a local network without BBR, and nothing else is changed."""

import re

import pytest

import harness
from faults.networks import Cable, two_machines

SETTING = "/proc/sys/net/ipv4/tcp_congestion_control"  # each network namespace has its own


def congestion_controls(machine):
    """Return the congestion control of each connection that has sent bulk data."""
    listing = harness.run(*machine, "ss", "--tcp", "--info", "--numeric", "--oneline").stdout
    found = re.findall(r"\s(bbr|cubic|reno) .*?bytes_sent:(\d+)", listing)
    return [name for name, sent in found if int(sent) > 100_000]


@pytest.mark.native
@pytest.mark.parametrize("wanted", ["bbr", "reno"])
def test_bulk_connections_leave_bbr_and_keep_any_other(wanted, cluster, new_run):
    with two_machines() as cable:
        # A kernel that does not offer BBR to a namespace keeps its own default there.
        for machine in (cable.near, cable.far):
            script = f"echo {wanted} >{SETTING}; cat {SETTING}"
            default = harness.run(*machine, "sh", "-c", script).stdout.strip()
        expected = "cubic|reno" if default == "bbr" else default
        started = cluster(listen=f"{Cable.NEAR}:0", flags=["--insecure"], wrapper=cable.near)
        run = new_run(started, world_size=1, elements=100_003)
        run.start(0, wrapper=cable.far)
        run.train_to(3)
        for machine in (cable.near, cable.far):
            (name,) = congestion_controls(machine)
            assert re.fullmatch(expected, name)
        run.trainers[0].leave()
