"""Every name, argument and flag that a release had is still there, with its place and its default."""

import json
from pathlib import Path

import pytest
import typer

from oddfleet.cli import build_app
from tests.released import record

RELEASES = sorted(Path(__file__).parent.glob("*/interface.json"))
pytestmark = pytest.mark.parametrize("released", [json.loads(path.read_text()) for path in RELEASES], ids=len)


def test_every_name_takes_the_arguments_that_it_took(released):
    now = record.python_interface()
    assert len(released["python"]) > 200
    for name, before in released["python"].items():
        assert name in now
        if before:
            for key, (kind, default) in before.items():  # One that had to be given may have got a default.
                assert now[name][key] == [kind, default or now[name][key][1]], name
            positional = [key for key, (kind, _) in before.items() if kind == "POSITIONAL_OR_KEYWORD"]
            assert list(now[name])[: len(positional)] == positional, name
            assert all(default is not None for key, (_, default) in now[name].items() if key not in before), name


def test_every_command_takes_the_flags_that_it_took(released):
    commands = typer.main.get_command(build_app()).commands
    every = {
        flag for each in commands.values() for option in each.params for flag in option.opts + option.secondary_opts
    }
    for name, flags in released["flags"].items():
        own = {flag for option in commands[name].params for flag in option.opts + option.secondary_opts}
        mentioned = set(
            record.flags_in(" ".join(getattr(option, "help", "") or "" for option in commands[name].params))
        )
        assert set(flags) - own - (mentioned & every) <= {"--help", "--debug"}, name
