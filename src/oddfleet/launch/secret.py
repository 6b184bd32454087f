"""The secret that the machines of a `--join` run share: where it comes from, and what it signs.

Only signatures leave this module. The secret itself is never shown or sent.
"""

import contextlib
import hmac
import os
import secrets
import shlex
import socket
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from oddfleet.launch.supervise import announce
from oddfleet.spec.errors import Error
from oddfleet.spec.stored import flush_to_disk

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
