import os
from typing import NamedTuple
from unittest import mock

import pytest

from oddfleet.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def oddfleet(capfd, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder. The output includes that of the ranks it starts."""
    monkeypatch.chdir(tmp_path)

    def oddfleet(*arguments, **env):
        with mock.patch.dict(os.environ, env), pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        return Result(ending.value.code, *capfd.readouterr())

    return oddfleet
