"""A run and a resume across two hosts that share no run folder, made of network namespaces."""

import os
import shutil

import pytest
from support import MPIEXEC, PROGRAMS, assert_same_run, needs_procgen, run, training, wait_until

pytestmark = [
    needs_procgen,
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and ip"),
]
HOSTS = ("10.77.0.1", "10.77.0.2")  # these exist only inside the namespaces made below
PREFIX = f"train-procgen-{os.getpid()}-"


def link(host, fact):
    return run(["ip", "netns", "exec", host, "cat", f"/sys/class/net/eth0/{fact}"]).stdout.strip()


@pytest.fixture
def hosts(tmp_path):
    first, second = names = [PREFIX + host for host in HOSTS]
    for name in names:
        run(["ip", "netns", "add", name])
    try:
        run(f"ip -n {first} link add eth0 type veth peer name eth0 netns {second}".split())
        for name, host in zip(names, HOSTS, strict=True):
            for words in (f"addr add {host}/24 dev eth0", "link set eth0 up", "link set lo up"):
                run(["ip", "-n", name, *words.split()])
        # A link takes up to a second to come up, and MPI passes over one that is still down.
        wait_until(lambda: all(link(name, "operstate") == "up" for name in names), seconds=30)
        for folder in (*HOSTS, "disk"):
            (tmp_path / folder).mkdir()
        yield names
    finally:
        for name in names:
            run(["ip", "netns", "delete", name])


def test_a_run_and_its_resume(tmp_path, hosts, small_checkpoint):
    shutil.copy(small_checkpoint, tmp_path / HOSTS[0] / "start")
    launcher = [
        *("ip", "netns", "exec", hosts[0], MPIEXEC, "-launcher", "ssh", "-iface", "eth0"),
        *("-launcher-exec", str(PROGRAMS / "enter_host.sh"), "-hosts", ",".join(HOSTS)),
        *("-np", "4"),
    ]
    env = os.environ | {"NAMESPACES": PREFIX, "DISKS": str(tmp_path)}
    # Left alone, MPI's transport sees one kernel and uses shared memory between the hosts.
    env |= {"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"}

    def train(name, updates):
        disk = tmp_path / "disk"
        flags = ("--test_worker_interval", 4, "--load_path", disk / "start", "--resume")
        own_disk = f'mount --bind {tmp_path / HOSTS[0]} {disk} && exec "$@"'
        argv = [*launcher, *training(disk / name, updates, *flags)]
        return run(["unshare", "--mount", "sh", "-c", own_disk, "sh", *argv], env=env)

    train("whole", 6)
    train("resumed", 3)
    assert "resuming after update 3" in train("resumed", 6).stdout
    assert_same_run(tmp_path / HOSTS[0] / "whole", tmp_path / HOSTS[0] / "resumed")
    assert not list((tmp_path / HOSTS[1]).iterdir())
    received = int(link(hosts[1], "statistics/rx_bytes"))
    print(f"the second host received {received:,} bytes")
    assert received > 500_000
