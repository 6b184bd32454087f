import os
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from oddfleet.config.errors import Error
from oddfleet.launch.gate import Secret, given_secret, stored_secret

TEXT = "correct horse battery staple"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("ODDFLEET_SECRET", raising=False)
    return tmp_path / "config/oddfleet/secret"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_machines_that_share_a_home_and_all_come_first_make_one_private_secret(stored, capsys):
    with ThreadPoolExecutor(8) as pool:
        (secret,) = set(pool.map(lambda _: stored_secret(is_first=True, first_host="box"), range(8)))
    assert secret == stored_secret(is_first=False, first_host="box")
    assert (mode(stored), mode(stored.parent), list(stored.parent.iterdir())) == (0o600, 0o700, [stored])
    said = capsys.readouterr().err
    assert said.count("Made a secret") == 1
    assert secret.key.decode() not in said + repr(secret)


def test_the_line_that_the_first_machine_prints_gives_another_the_secret(tmp_path, monkeypatch, capsys):
    secret = stored_secret(is_first=True, first_host="box")
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "scp" in line)
    assert "box:" in line
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "another home"))
    subprocess.run(["sh", "-c", 'scp() { cp "$1" "${2#*:}" "$3"; }; ' + line], check=True)
    assert stored_secret(is_first=False, first_host="box").key == secret.key
    assert capsys.readouterr().err == ""


def test_a_later_machine_makes_no_secret_and_is_told_where_to_get_it(stored):
    with pytest.raises(Error, match=r"(?s)has no secret.*scp -p box:.*ODDFLEET_SECRET.*--secret-file"):
        stored_secret(is_first=False, first_host="box")
    assert not stored.exists()


def test_a_stored_secret_that_others_can_read_is_closed(stored, capsys):
    stored_secret(is_first=True, first_host="box")
    stored.chmod(0o644)
    stored_secret(is_first=False, first_host="box")
    assert mode(stored) == 0o600
    assert "could read the secret" in capsys.readouterr().err


@pytest.mark.parametrize("saved", ["{}", "{}\n", "{}\r\n", "\ufeff{}\r\n", "\n {} \n\n"])
def test_a_file_as_editors_save_it_equals_the_variable_and_comes_before_it(tmp_path, monkeypatch, saved):
    (tmp_path / "key").write_bytes(saved.format(TEXT).encode())
    monkeypatch.setenv("ODDFLEET_SECRET", TEXT)
    expected = given_secret(None).key
    monkeypatch.setenv("ODDFLEET_SECRET", "another secret altogether")
    assert given_secret(tmp_path / "key").key == expected
    assert "ODDFLEET_SECRET" not in os.environ


def test_what_is_no_secret_is_refused_and_a_short_one_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "blank").write_text(" \n")
    for file, words in ((tmp_path / "blank", "is empty"), (Path("/dev/zero"), "over 4096"), (tmp_path, "Can't read")):
        with pytest.raises(Error, match=words):
            given_secret(file)
    monkeypatch.setenv("ODDFLEET_SECRET", "")
    with pytest.raises(Error, match="ODDFLEET_SECRET is empty"):
        given_secret(None)
    monkeypatch.setenv("ODDFLEET_SECRET", "1234")
    given_secret(None)
    assert "short enough to guess" in capsys.readouterr().err


def test_a_signature_covers_where_its_parts_end():
    secret = Secret(b"key", "a test")
    assert secret.has_signed(secret.sign(b"ab", b"c"), b"ab", b"c")
    assert not secret.has_signed(secret.sign(b"ab", b"c"), b"a", b"bc")
