"""The store at which the ranks of one machine meet. The launcher hosts it, on the loopback interface only."""

import socket
import sys
from typing import Self

_ADDRESS = "127.0.0.1"
_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": _INTERFACE, "NCCL_SOCKET_IFNAME": _INTERFACE}


class LoopbackStore:
    """Listens at once, so that ranks can start, and answers from `serve` on, which has to import torch."""

    def __init__(self) -> None:
        # Left to bind by itself, TCPStore would listen on every interface.
        self._listener = socket.create_server((_ADDRESS, 0), backlog=socket.SOMAXCONN)
        self._port: int = self._listener.getsockname()[1]
        self._server: object = None

    def variables(self) -> dict[str, str]:
        """What sends `env://` rendezvous here, and keeps the ranks' own sockets on loopback."""
        return {
            "MASTER_ADDR": _ADDRESS,
            "MASTER_PORT": str(self._port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            **LOOPBACK_ONLY,
        }

    def serve(self) -> None:
        import torch.distributed as dist

        descriptor = self._listener.detach()  # The server closes it.
        self._server = dist.TCPStore(
            _ADDRESS, self._port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
        )

    def close(self) -> None:
        """Ranks that are waiting on the store get an error."""
        self._server = None
        self._listener.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
