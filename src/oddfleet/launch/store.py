"""The store at which ranks meet. A launcher hosts it, on one address: loopback, for the ranks of one machine."""

import socket
import sys
from typing import Self

from oddfleet.launch.endpoint import family_of, is_loopback

_ADDRESS = "127.0.0.1"
_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": _INTERFACE, "NCCL_SOCKET_IFNAME": _INTERFACE}


def store_variables(address: str, port: int) -> dict[str, str]:
    """What sends `env://` rendezvous there. With the store on loopback, the ranks' own sockets stay there too."""
    variables = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    return variables | LOOPBACK_ONLY if is_loopback(address) else variables


class RanksStore:
    """Listens at once, so that ranks can start, and answers from `serve` on, which has to import torch."""

    def __init__(self, address: str) -> None:
        # Left to bind by itself, TCPStore would listen on every interface.
        self._listener = socket.create_server((address, 0), family=family_of(address), backlog=socket.SOMAXCONN)
        self._address = address
        self.port: int = self._listener.getsockname()[1]
        self._server: object = None

    def variables(self) -> dict[str, str]:
        return store_variables(self._address, self.port)

    def serve(self) -> None:
        import torch.distributed as dist

        descriptor = self._listener.detach()  # The server closes it.
        self._server = dist.TCPStore(
            self._address, self.port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
        )

    def close(self) -> None:
        """Ranks that are waiting on the store get an error."""
        self._server = None
        self._listener.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LoopbackStore(RanksStore):
    def __init__(self) -> None:
        super().__init__(_ADDRESS)
