"""Emulated hosts that can be switched off: each has its own network, name and disk, and reaches only the others."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from oddfleet.launch.emulate import build_network
from oddfleet.launch.reaper import start_reaper

RAY_HEAD = "10.77.0.1:6379"
_BOOT = """
hostname "$1" && mount --bind "$2" "$3/disk" && mount --bind "$3/hosts" /etc/hosts &&
mount --bind "$3/shm" /dev/shm && mount --bind /dev/null /etc/resolv.conf &&
cd "$3/disk" && exec 2>> "$4" >&2 && shift 4 && exec "$@"
"""


class Hosts:
    def __init__(self, count, reaper, root, env):
        self.count, self.root, self._reaper = count, root, reaper
        self._network = build_network(count, 10_000, reaper)
        self.shared, home = root / "shared", root / "disk"
        self.shared.mkdir()
        home.mkdir()
        (root / "shm").mkdir()  # A host that is switched off would leave its files in the real one.
        (root / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"10.77.0.{n + 1} host{n}\n" for n in range(count))
        )
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "OMP_NUM_THREADS": "1", "SHARED": str(self.shared)}
        places = dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(home)) | {"ODDFLEET_CACHE": str(home / "cache")}
        places["XDG_CONFIG_HOME"] = str(home / ".config")
        keys = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "ODDFLEET_SECRET": secrets.token_hex(32)}
        self._env = os.environ | quiet | places | keys | env
        self._logs = {}
        for host in range(count):
            self.disk(host).mkdir()

    def disk(self, host):
        """Every host sees its own under one path, which is its working folder and its home."""
        return self.root / f"disk{host}"

    def start(self, host, *command, **env):
        """A variable that is None is unset."""
        log = self.root / f"{len(self._logs):03}-host{host}.log"
        log.touch()
        boot = ["unshare", "--uts", "sh", "-c", _BOOT, "sh", f"host{host}", self.disk(host), self.root, log, *command]
        variables = {name: value for name, value in (self._env | env).items() if value is not None}
        process = self._reaper.start(self._network.on_host(host, list(map(str, boot))), variables)
        self._logs[process] = log
        return process

    def start_ray(self, host, cpus, gpus=0, **env):
        # Without this file, Ray's head asks the network which cloud it is in, even with its reports off.
        (self.disk(host) / "ray_bootstrap_config.yaml").write_text("{}")
        # Ray looks up its route to this address to learn its own. Here that leads back to the host itself.
        self.ip(host, "route", "replace", "local", "8.8.8.8", "dev", "lo", "src", f"10.77.0.{host + 1}")
        role = ["--address", RAY_HEAD] if host else ["--head", "--include-dashboard=false"]
        sizes = ["--num-cpus", cpus, "--num-gpus", gpus, "--object-store-memory", 80_000_000]
        ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--node-ip-address", f"10.77.0.{host + 1}"]
        no_idle_workers = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
        return self.start(host, *ray, *role, *sizes, **no_idle_workers | env)

    def output(self, process):
        return self._logs[process].read_text()

    def story(self):
        return "".join(f"\n--- {log.stem}\n{log.read_text()[-4000:]}" for log in self._logs.values())

    def wait_until(self, condition, *needed, seconds=120):
        """Fails at once if one of the `needed` processes ends first."""
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, self.story()
            assert all(process.poll() is None for process in needed) or condition(), self.story()
            time.sleep(0.02)
        return result

    def finish(self, *processes, status=0):
        self.wait_until(lambda: all(process.poll() is not None for process in processes))
        assert [process.returncode for process in processes] == [status] * len(processes), self.story()

    def switch_off(self, host):
        """It falls silent first, so that no peer hears a connection close. Returns what its disk held."""
        self.ip(host, "link", "set", "eth0", "down")
        self.kill(host)
        files = [path.relative_to(self.disk(host)) for path in self.disk(host).rglob("*")]
        shutil.rmtree(self.disk(host))
        return files

    def switch_on(self, host):
        self.disk(host).mkdir()
        self.ip(host, "link", "set", "eth0", "up")

    def kill(self, host):
        while pids := subprocess.check_output([_IP, "netns", "pids", self._network.hosts[host]]).split():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(int(pid), number)

    def ip(self, host, *arguments):
        subprocess.run([_IP, "-n", self._network.hosts[host], *arguments], check=True)


_IP = shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")


@contextlib.contextmanager
def emulated_hosts(count, **env):
    # A short path, since Ray puts sockets below it.
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as root, start_reaper() as reaper:
        hosts = Hosts(count, reaper, Path(root), env)
        try:
            yield hosts
        finally:
            for host in range(count):
                hosts.kill(host)


def lack():
    """Why hosts can't be emulated here, or nothing."""
    probe = [_IP or "false", "link", "add", "type", "veth"]
    if (
        sys.platform != "linux"
        or os.geteuid()
        or subprocess.run(["unshare", "-nmu", *probe], capture_output=True).returncode
    ):
        return "needs root, with iproute2 and the right to make namespaces"
    return ""
