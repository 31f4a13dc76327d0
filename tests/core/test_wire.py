"""The bytes and the messages that the busiest host sends, with MPI kept to TCP on the loopback."""

import functools
import json
import math
import sys
from pathlib import Path

import pytest
from launch import launcher, run

PROGRAM = Path(__file__).parent / "programs" / "wire_counts.py"
OVER_TCP = {
    "MATEX_ENABLE": "0",  # the program starts the core itself, with no watchdog to send anything
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}
# MPICH deals the ranks to its own pretend hosts in turn, so ours follow that order.
LAYOUTS = ["abcdefghijklmnop", pytest.param("abcdabcdab", marks=pytest.mark.slow)]
HEADERS = 1.03  # MPI's and ours


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    @functools.cache
    def of(hosts):
        env = {
            "_MATEX_HOSTS": ",".join(hosts),
            "MPIR_CVAR_NUM_CLIQUES": str(len(set(hosts))),
            **OVER_TCP,
        }
        command = [*launcher(len(hosts)), sys.executable, PROGRAM]
        return json.loads(run(command, tmp_path_factory.mktemp("wire"), env).stdout)

    return of


@pytest.mark.parametrize("hosts", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "crossings"),
    [("allreduce", 2), ("compressed allreduce", 1), ("large sum", 2)],
)
def test_a_sum_sends_the_fewest_bytes(counts, hosts, name, crossings):
    fewest = crossings * (1 - 1 / len(set(hosts)))
    assert fewest <= counts(hosts)[name] <= HEADERS * fewest


@pytest.mark.parametrize("hosts", LAYOUTS)
def test_a_shard_goes_to_each_host_once(counts, hosts):
    """And in a scatter, a host sends once what is not its own."""
    own = max(map(hosts.count, hosts)) / len(hosts)
    gather = own * (len(set(hosts)) - 1)
    for name, fewest in {"large gather": gather, "scatter and gather": gather + 1 - own}.items():
        assert fewest <= counts(hosts)[name] <= HEADERS * fewest, name


@pytest.mark.parametrize("hosts", LAYOUTS)
def test_a_small_sum_takes_one_message_for_each_doubling_of_the_hosts(counts, hosts):
    assert round(counts(hosts)["messages of a small sum"]) == math.log2(len(set(hosts)))
