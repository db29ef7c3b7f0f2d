"""An emulated cluster on this machine: hosts in private namespaces, real TCP, and slow rack uplinks.

    with Racks(racks=2, hosts_per_rack=2, uplink="400mbit") as cluster:
        process = cluster.popen("node1", [sys.executable, "program.py"])

Each host has its own network and host name, and shares the file system and the process ids. Hosts are
dealt to racks in turn, so name order is the worst order for a ring. "spine" is one more place to run a
program, outside every rack. There is no route out, and nothing is added to this machine's own network.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

SPINE = "spine"
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"


@cache
def unavailable():
    """Why there can be no emulated cluster here, or None. For `pytest.mark.skipif` or `pytest.skip`."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "tc") if not shutil.which(tool, path=_PATH)]:
        return f"emulated racks need {', '.join(missing)}"
    try:
        Racks(1, 1).close()
    except OSError as error:
        return f"emulated racks need network namespaces, bridges and traffic shaping: {error}"
    return None


class Racks:
    def __init__(self, racks=2, hosts_per_rack=2, uplink="400mbit"):
        self.hosts = [f"node{number}" for number in range(1, racks * hosts_per_rack + 1)]
        self.racks = {f"rack{rack + 1}": self.hosts[rack::racks] for rack in range(racks)}
        self.directory = Path(tempfile.mkdtemp(prefix="onemesh-racks-"))
        self.topology = self.directory / "topology.conf"
        self._holders, self._started = {}, []
        lines = [f"SwitchName={rack} Nodes={','.join(hosts)}\n" for rack, hosts in self.racks.items()]
        self.topology.write_text("".join(lines) + f"SwitchName=top Switches={','.join(self.racks)}\n")
        names = [f"{self.address(host)} {host}\n" for host in (SPINE, *self.hosts)]
        (self.directory / "hosts").write_text("127.0.0.1 localhost\n" + "".join(names))
        try:
            for host in (SPINE, *self.hosts):
                self._hold(host)
            self._wire(uplink)
        except BaseException:
            self.close()
            raise

    def address(self, host):
        return f"10.88.0.{254 if host == SPINE else self.hosts.index(host) + 1}"

    def command(self, host, arguments, cwd=None):
        """A command line that runs `arguments` on `host`. The process keeps its id."""
        user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        enter = ["nsenter", f"--target={self._holders[host].pid}", *user, "--net", "--uts", "--mount"]
        return [*enter, "env", f"--chdir={cwd or os.getcwd()}", *map(str, arguments)]

    def enter(self, host):
        """Move this process, which must have one thread, as after a fork, onto `host` for good."""
        folder, libc = os.getcwd(), ctypes.CDLL(None, use_errno=True)
        for kind in ("user", "net", "uts", "mnt")[os.geteuid() == 0 :]:
            with open(f"/proc/{self._holders[host].pid}/ns/{kind}") as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace of {host}")
        os.chdir(folder)

    def popen(self, host, arguments, env=None, cwd=None, **options):
        """`env` adds to this process's environment. Whatever still runs on a host is killed at `close`."""
        environment = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
        self._started.append(subprocess.Popen(self.command(host, arguments, cwd), env=environment, **options))
        return self._started[-1]

    def launch(self, arguments, env=None, port=29500, **options):
        """One process on each host, ranked in name order, with the variables that torchrun would set."""
        shared = {
            "WORLD_SIZE": len(self.hosts),
            "MASTER_ADDR": self.hosts[0],
            "MASTER_PORT": port,
            **(env or {}),
        }
        return [
            self.popen(host, arguments, {**shared, "RANK": r}, **options) for r, host in enumerate(self.hosts)
        ]

    def uplink_bytes(self):
        """For each rack, the bytes that have left it and entered it, with packet headers."""
        lines = Path(f"/proc/{self._holders[SPINE].pid}/net/dev").read_text().splitlines()[2:]
        counters = {name.strip(): rest.split() for name, _, rest in (line.partition(":") for line in lines)}
        return {
            rack: (int(counters[f"{rack}-out"][8]), int(counters[f"{rack}-out"][0])) for rack in self.racks
        }

    def cut(self, name):
        """Unplug a host, or a rack's uplink. Packets vanish; no connection is closed."""
        self._shell(SPINE, f"ip link set {name}-in nomaster")

    def mend(self, name):
        switch = next((rack for rack, hosts in self.racks.items() if name in hosts), "top")
        self._shell(SPINE, f"ip link set {name}-in master {switch}")

    def processes(self):
        """The ids of all that runs on the hosts and the spine, daemons too."""
        holders = {holder.pid for holder in self._holders.values()}
        ours = {_network_of(pid) for pid in holders} - {None, _network_of(os.getpid())}
        pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
        return [pid for pid in pids if pid not in holders and _network_of(pid) in ours]

    def close(self):
        while pids := self.processes():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        for process in (*self._started, *self._holders.values()):
            with process:
                process.kill()
        self._holders.clear()
        shutil.rmtree(self.directory, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _hold(self, host):
        """Namespaces last as long as a process in them: here one that waits for our pipe to close."""
        script = f"echo {host} >/proc/sys/kernel/hostname || hostname {host}; "
        script += f"mount --bind {self.directory}/hosts /etc/hosts; echo ready; exec cat"
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", script]
        if host != SPINE:
            command = self.command(SPINE, command)
        elif os.geteuid() != 0:
            command.insert(1, "--map-root-user")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        holder = self._holders[host] = subprocess.Popen(command, text=True, start_new_session=True, **pipes)
        if holder.stdout.readline() != "ready\n":
            raise OSError(holder.stderr.read().strip())

    def _wire(self, uplink):
        ip = [
            "link set lo up",
            # A bridge borrows a port's hardware address, and any interface answers ARP for the spine.
            # Left so, a cut would also change the address by which other hosts know the spine.
            "link add top up address 02:00:00:00:00:01 type bridge",
            f"address add {self.address(SPINE)}/24 dev top",
        ]
        shaping = []
        for rack, hosts in self.racks.items():
            ip += [
                f"link add {rack} up arp off type bridge",
                f"link add {rack}-out type veth peer name {rack}-in",
            ]
            ip += [f"link set {rack}-out master {rack} up", f"link set {rack}-in master top arp off up"]
            shaping += [
                f"qdisc add dev {rack}-{end} root tbf rate {uplink} burst 256kb latency 100ms"
                for end in ("in", "out")
            ]
            for host in hosts:
                ip += [f"link add {host}-in type veth peer name eth0 netns {self._holders[host].pid}"]
                ip += [f"link set {host}-in master {rack} arp off up"]
        self._shell(SPINE, "ip -batch -", ip)
        self._shell(SPINE, "tc -batch -", shaping)
        for host in self.hosts:
            setup = ["link set lo up", f"address add {self.address(host)}/24 dev eth0", "link set eth0 up"]
            self._shell(host, "ip -batch -", setup)

    def _shell(self, host, line, batch=()):
        command = self.command(host, [f"PATH={_PATH}", *line.split()])
        done = subprocess.run(
            command, input="".join(f"{entry}\n" for entry in batch), capture_output=True, text=True
        )
        if done.returncode:
            raise OSError(f"`{line}` on {host}: {done.stderr.strip()}")


def _network_of(pid):
    try:
        return os.readlink(f"/proc/{pid}/ns/net")
    except OSError:
        return None
