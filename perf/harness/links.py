"""The links between ranks: shared memory, and TCP on a rate-limited loopback of our own.

Both directions pass through the loopback's one queue. So at "1gbit" two ranks that send at once
get half a gigabit each, where a full-duplex cable would give each the whole.
"""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

# Through libfabric, because the MPICH wheel's UCX cannot connect where there is only a loopback.
_MPI_OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "MATEX_SHARED_MEMORY": "0",
}


@dataclass(frozen=True)
class Link:
    name: str
    bits_per_second: int | None  # None: shared memory, or the bare loopback for what has only TCP.

    @property
    def tcp(self) -> bool:
        return self.bits_per_second is not None

    @property
    def environment(self) -> dict[str, str]:
        """For MPICH. It does not depend on the rate, so one job serves every TCP link."""
        return _MPI_OVER_TCP if self.tcp else {}

    def fault(self, carried: float, seconds: float, gradient_bytes: int) -> str | None:
        """Say why a step that put `carried` bytes on the loopback cannot have used this link."""
        if self.bits_per_second is None:
            if carried > 0.1 * gradient_bytes:
                return f"{carried:,.0f} bytes a step went over TCP instead of shared memory"
        elif carried < 0.9 * gradient_bytes:  # Two ranks move this much even in 16 bits.
            return f"only {carried:,.0f} bytes a step crossed the {self.name} link"
        elif 8 * carried / seconds > 1.1 * self.bits_per_second:
            return f"the {self.name} link carried {8 * carried / seconds / 1e9:.2f} Gbit/s"
        return None


LINKS = {
    link.name: link for link in (Link("shm", None), Link("10gbit", 10**10), Link("1gbit", 10**9))
}


class Network:
    """A network namespace that holds only a loopback.

    It has no name. It belongs to a process that ends when our pipe to it closes, so nothing is
    left behind even if the driver is killed.
    """

    def __enter__(self) -> "Network":
        root = os.geteuid() == 0
        as_root = [] if root else ["--map-root-user"]
        self._holder = subprocess.Popen(
            ["unshare", *as_root, "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout
        if not self._holder.stdout.readline():
            raise SystemExit("cannot make a network namespace: run as root or allow user ones")
        user = [] if root else ["--user", "--preserve-credentials"]
        self.prefix = ["nsenter", f"--target={self._holder.pid}", *user, "--net"]
        self._run("ip link set lo up")
        return self

    def __exit__(self, *exception: object) -> None:
        self._holder.communicate()

    def limit(self, link: Link) -> None:
        if link.tcp:
            rate = f"rate {link.bits_per_second}bit burst 256kb latency 50ms"
            self._run(f"tc qdisc replace dev lo root tbf {rate}")

    def bytes_carried(self) -> int:
        counters = Path(f"/proc/{self._holder.pid}/net/dev").read_text()
        return int(counters.split(" lo:")[1].split()[0])

    def _run(self, command: str) -> None:
        subprocess.run([*self.prefix, *command.split()], check=True, timeout=30)
