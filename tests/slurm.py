"""A real Slurm of one node, in a network namespace of its own."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from ctypes.util import find_library
from pathlib import Path

import pytest
from support import run, started, wait_until

needs_slurm = pytest.mark.skipif(
    os.geteuid() != 0
    or not all(map(shutil.which, ("ip", "slurmctld", "slurmd", "sbatch")))
    or not find_library("pmix"),
    reason="needs root, ip, and Debian's slurmctld, slurmd, slurm-client and libpmix-dev",
)
ADDRESS = "10.78.0.1"  # it exists only inside the namespace
SETTINGS = """ClusterName=tests
SlurmctldHost={host}({address})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MpiDefault={mpi}
MailProg=/bin/true
GresTypes=gpu
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
NodeName={host} NodeAddr={address} CPUs=4 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, namespace, folder):
        self.inside, self.folder = ["ip", "netns", "exec", namespace], folder
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}

    def __call__(self, *argv, **options):
        return run([*self.inside, *map(str, argv)], env=self.env, **options).stdout.strip()

    def field(self, job, name):
        words = self("scontrol", "show", "job", job).split()
        return next(word for word in words if word.startswith(f"{name}=")).partition("=")[2]

    def wait_for(self, job, state):
        wait_until(lambda: self.field(job, "JobState") == state, seconds=200, pause=0.5)

    def start_again(self, job):
        """Slurm holds a requeued job back for two minutes."""
        self.wait_for(job, "PENDING")
        self("scontrol", "update", f"JobId={job}", "StartTime=now+3")


@contextmanager
def one_node_slurm(folder, mpi="none"):
    name, host = f"train-procgen-{os.getpid()}-slurm", socket.gethostname().partition(".")[0]
    slurm = Slurm(name, folder)
    settings = SETTINGS.format(host=host, address=ADDRESS, mpi=mpi, folder=folder)
    (folder / "slurm.conf").write_text(settings)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but must be named
    for number in range(4):
        (folder / f"gpu{number}").touch()
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    with ExitStack() as stack:
        run(["ip", "netns", "add", name])
        stack.callback(run, ["ip", "netns", "delete", name])
        for words in (
            "link add eth0 type veth peer name eth1",
            f"addr add {ADDRESS}/24 dev eth0",
            *(f"link set {link} up" for link in ("eth0", "eth1", "lo")),
        ):
            run(["ip", "-n", name, *words.split()])
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": slurm.env}
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(started([*slurm.inside, daemon, "-D"], **quiet))
        wait_until(lambda: slurm("sinfo", "-ho", "%t") == "idle", seconds=20, pause=0.5)
        try:
            yield slurm
        finally:
            slurm("scancel", "--user=root", "--signal=KILL", "--full")
            slurm("scancel", "--user=root")
            wait_until(lambda: not slurm("squeue", "-h"), seconds=90, pause=0.5)
