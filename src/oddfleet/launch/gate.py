"""A gate lets a TCP connection in once both ends have proved that they know the secret. A tunnel calls one.

    gate   → caller:  the protocol's name, and a random challenge
    caller → gate:    a random challenge of its own, and its signature of both
    gate   → caller:  its own signature of both, or zeros if the caller's was wrong

The caller signs first, so a stranger gets nothing to test guesses against. Nothing is encrypted.
"""

import contextlib
import hmac
import os
import secrets
import selectors
import shlex
import socket
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from oddfleet.comm.address import LOOPBACK, is_loopback
from oddfleet.comm.connections import Caller, Greeter
from oddfleet.config.errors import Error
from oddfleet.config.stored import flush_to_disk
from oddfleet.launch.endpoint import JoinAddress
from oddfleet.launch.local import announce

# The secret that the machines of a `--join` run share: where it comes from, and what it signs.
#
# Only signatures leave this module. The secret itself is never shown or sent.

SECRET_VARIABLE = "ODDFLEET_SECRET"
SIGNATURE_BYTES = 32
_MOST_BYTES = 4096
_GUESSABLE_BYTES = 16


@dataclass(frozen=True)
class Secret:
    key: bytes = field(repr=False)
    origin: str
    """The variable or the file that it came from."""

    def sign(self, *parts: bytes) -> bytes:
        # With their lengths, or bytes could be moved from one part to the next.
        message = b"".join(len(part).to_bytes(8) + part for part in parts)
        return hmac.digest(self.key, message, "sha256")

    def has_signed(self, signature: bytes, *parts: bytes) -> bool:
        return hmac.compare_digest(signature, self.sign(*parts))


def given_secret(file: Path | None) -> Secret | None:
    """That of `--secret-file`, or else of the environment, which loses it: a script may log what it inherits."""
    text = os.environ.pop(SECRET_VARIABLE, None)
    if file is not None:
        secret = _read(file)
        if _is_exposed(file):
            announce(f"Other users can read the secret. Close it with: chmod 600 {shlex.quote(str(file))}")
        return secret
    return None if text is None else _checked(os.fsencode(text), SECRET_VARIABLE)


def stored_secret(*, is_first: bool, first_host: str | None) -> Secret:
    """That in the user's config folder. Only the first machine makes one, since the others need the same.

    `first_host` is the name by which the others reach that machine, if it is known.
    """
    path = _stored_path()
    if not os.path.lexists(path):
        if not is_first:
            raise Error(f"{socket.gethostname()} has no secret to join with. {how_to_copy(first_host)}")
        _create(path, first_host or socket.gethostname())
    secret = _read(path)
    if _is_exposed(path):
        with contextlib.suppress(OSError):
            path.chmod(0o600)
        announce(f"Other users could read the secret in {path}. If one may have, delete it on every machine.")
    return secret


def how_to_copy(host: str | None, source: Path | None = None) -> str:
    host = host or "FIRST-MACHINE"
    host = f"[{host}]" if ":" in host else host
    remote = shlex.quote(f"{host}:{source or '.config/oddfleet/secret'}")
    folder = '"${XDG_CONFIG_HOME:-$HOME/.config}/oddfleet"'
    return (
        f"Copy the first machine's secret with\n    mkdir -p {folder} && scp -p {remote} {folder}\n"
        f"or give all machines the same one, in {SECRET_VARIABLE} or with --secret-file."
    )


def _stored_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config").absolute() / "oddfleet" / "secret"


def _create(path: Path, host: str) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".secret-") as draft:  # For its owner only.
            draft.write(secrets.token_hex(32) + "\n")
            draft.flush()
            flush_to_disk(draft.fileno())
            # Unlike a rename, a link fails if another machine with this home folder was quicker.
            os.link(draft.name, path)
    except OSError as error:
        if path.is_file():
            return
        raise Error(
            f"Can't make a secret in {path}: {error.strerror}. Give one in {SECRET_VARIABLE} or with --secret-file."
        ) from None
    announce(
        f"Made a secret in {path}. Machines that share this home folder need nothing more.\n"
        f"Each other one needs it before it joins. {how_to_copy(host, path)}"
    )


def _read(path: Path) -> Secret:
    try:
        with path.open("rb") as file:
            return _checked(file.read(_MOST_BYTES + 1), str(path))
    except OSError as error:
        raise Error(f"Can't read the secret in {path}: {error.strerror}. Check the path and its owner.") from None


def _checked(content: bytes, origin: str) -> Secret:
    advice = "`openssl rand -hex 32` prints a good one."
    key = content.removeprefix(b"\xef\xbb\xbf").strip()  # What editors put around a line.
    if not key:
        raise Error(f"The secret in {origin} is empty. {advice}")
    if len(content) > _MOST_BYTES:
        raise Error(f"{origin} holds over {_MOST_BYTES} bytes, so it is no secret. {advice}")
    if len(key) < _GUESSABLE_BYTES:
        announce(f"The secret in {origin} is short enough to guess. {advice}")
    return Secret(key, origin)


def _is_exposed(path: Path) -> bool:
    return path.is_file() and bool(path.stat().st_mode & 0o077)


_PROTOCOL = b"oddfleet gate 1\n"
_CHALLENGE_BYTES = 32
_REFUSAL = bytes(SIGNATURE_BYTES)
_POLL_SECONDS = 0.1
_ATTEMPTS = 5
CALL_SECONDS = 10.0

Handler = Callable[[socket.socket], None]


class WrongSecret(Error):
    """The other end, or whoever wrote a value, has another secret."""


class _Server:
    """Accepts on one thread, and serves each caller that `_admit` lets in on another."""

    def __init__(self, greeter: Greeter, handle: Handler) -> None:
        self._greeter = greeter
        self._handle = handle
        self._connections: set[socket.socket] = set()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Ends the open connections too."""
        self._closing.set()
        self._thread.join()
        self._greeter.close()
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _admit(self, caller: Caller) -> bool:
        return True

    def _accept(self) -> None:
        while not self._closing.is_set():
            try:
                caller = self._greeter.wait(_POLL_SECONDS)
            except OSError:  # Out of file descriptors, perhaps only for a moment.
                self._closing.wait(_POLL_SECONDS)
                continue
            if caller and self._admit(caller):
                self._connections.add(caller.socket)
                threading.Thread(target=self._serve, args=[caller.socket], daemon=True).start()
            elif caller:
                caller.socket.close()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, Error):  # The caller learns of it as the connection closes.
            self._handle(connection)
        self._connections.discard(connection)


class Gate(_Server):
    """Of several `listeners` on networks, only the one that the first machine comes by stays open."""

    def __init__(self, listeners: Sequence[socket.socket], secret: Secret, handle: Handler) -> None:
        self._secret = secret
        super().__init__(Greeter(listeners, _CHALLENGE_BYTES + SIGNATURE_BYTES, _challenge), handle)

    def _admit(self, caller: Caller) -> bool:
        challenges = caller.challenge, caller.greeting[:_CHALLENGE_BYTES]
        is_proved = self._secret.has_signed(caller.greeting[_CHALLENGE_BYTES:], b"caller", *challenges)
        try:
            if is_proved:
                self._keep_only(caller.socket.getsockname()[0])
            caller.socket.sendall(self._secret.sign(b"gate", *challenges) if is_proved else _REFUSAL)
        except OSError:
            return False
        return is_proved

    def _keep_only(self, address: str) -> None:
        if is_loopback(address):
            return
        for listener in list(self._greeter.listeners):
            other = listener.getsockname()[0]
            if other != address and not is_loopback(other):
                self._greeter.stop_listening(listener)


class Tunnel(_Server):
    """A port on loopback that leads through a gate, for torch's clients, which can't prove anything themselves."""

    def __init__(self, gate: JoinAddress, secret: Secret) -> None:
        call(gate, lambda: secret).close()  # So that a fault is raised here, and not as a rank's lost connection.
        listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self.port: int = listener.getsockname()[1]
        super().__init__(Greeter([listener], 0), forward(lambda: call(gate, lambda: secret)))


def call(gate: JoinAddress, find_secret: Callable[[], Secret]) -> socket.socket:
    """A connection that is through the gate. Raises `OSError` only if nothing accepts it.

    The secret is looked for once the gate has answered, since its machine may just have made it in a shared home.
    """
    for _ in range(_ATTEMPTS):
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.create_connection((gate.host, gate.port), CALL_SECONDS))
            challenge = _receive(connection, len(_PROTOCOL) + _CHALLENGE_BYTES)
            if not challenge.startswith(_PROTOCOL):
                raise Error(
                    f"What listens at {gate} doesn't answer as this version of oddfleet would. Install the same "
                    "version on every machine, or choose another port if some other program has that one."
                )
            if _prove(connection, challenge, gate, find_secret()):
                connection.settimeout(None)
                on_failure.pop_all()
                return connection
    raise Error(f"{gate} hangs up before it has checked the secret. Look for a program here that floods that port.")


def forward(connect: Callable[[], socket.socket]) -> Handler:
    """A handler that joins each connection to a new one from `connect`, until either ends."""

    def handle(near: socket.socket) -> None:
        with connect() as far, selectors.DefaultSelector() as selector:
            for source, target in ((near, far), (far, near)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(source, selectors.EVENT_READ, (source, target))
            while True:
                for key, _ in selector.select():
                    source, target = key.data
                    data = source.recv(1 << 16)
                    if not data:
                        return
                    target.sendall(data)

    return handle


def _challenge() -> bytes:
    return _PROTOCOL + secrets.token_bytes(_CHALLENGE_BYTES)


def _prove(connection: socket.socket, theirs: bytes, gate: JoinAddress, secret: Secret) -> bool:
    """False if the gate hung up first, as it does when it is crowded."""
    ours = secrets.token_bytes(_CHALLENGE_BYTES)
    with contextlib.suppress(OSError):  # Reading finds the loss too.
        connection.sendall(ours + secret.sign(b"caller", theirs, ours))
    signature = _receive(connection, SIGNATURE_BYTES)
    if signature and not secret.has_signed(signature, b"gate", theirs, ours):
        raise WrongSecret(f"The secret in {secret.origin} is wrong: {gate} has another.")
    return bool(signature)


def _receive(connection: socket.socket, size: int) -> bytes:
    """Nothing, unless all of it comes."""
    data = b""
    with contextlib.suppress(OSError):
        while len(data) < size and (more := connection.recv(size - len(data))):
            data += more
    return data if len(data) == size else b""
