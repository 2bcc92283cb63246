"""The engine's stats document as a sample."""

from typing import Any

from slotwise.jobs.providers.base import Sample


class UsageMeter:
    """Keeps the CPU time of the reading before, because Podman leaves `precpu_stats` at zero."""

    def __init__(self, started_ns: int) -> None:
        self._read_ns, self._cpu_ns = started_ns, 0

    def sample(self, stats: dict[str, Any], now_ns: int) -> Sample | None:
        """None for the blank document of a container that has ended."""
        memory = stats.get("memory_stats") or {}
        cpu_ns = ((stats.get("cpu_stats") or {}).get("cpu_usage") or {}).get("total_usage")
        if not cpu_ns and not memory.get("usage"):
            return None
        cpu_percent = None
        if cpu_ns and now_ns > self._read_ns:
            cpu_percent = max(0.0, 100 * (cpu_ns - self._cpu_ns) / (now_ns - self._read_ns))
            self._read_ns, self._cpu_ns = now_ns, cpu_ns
        disks = (stats.get("blkio_stats") or {}).get("io_service_bytes_recursive")
        networks = stats.get("networks")
        return Sample(
            cpu_percent=cpu_percent,
            memory_usage=_working_set_bytes(memory),
            memory_limit=memory.get("limit") or None,
            disk_read=_disk_bytes(disks, "read"),
            disk_write=_disk_bytes(disks, "write"),
            network_received=_network_bytes(networks, "rx_bytes"),
            network_sent=_network_bytes(networks, "tx_bytes"),
        )


def _working_set_bytes(memory: dict[str, Any]) -> int | None:
    """Usage less the page cache that the kernel can take back. Its name differs between cgroup versions."""
    if not memory.get("usage"):
        return None
    details = memory.get("stats") or {}
    return max(0, int(memory["usage"] - details.get("total_inactive_file", details.get("inactive_file", 0))))


def _disk_bytes(disks: list[dict[str, Any]] | None, direction: str) -> int | None:
    return None if disks is None else sum(disk["value"] for disk in disks if disk["op"].lower() == direction)


def _network_bytes(networks: dict[str, dict[str, int]] | None, counter: str) -> int | None:
    return sum(network.get(counter, 0) for network in networks.values()) if networks else None
