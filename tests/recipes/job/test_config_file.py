import dataclasses
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddfleet.config.errors import Error
from oddfleet.config.fleet_file import read_fleet
from oddfleet.recipes.job.config import Config, checked, read_settings, to_toml

TEXT = '# A café\nmodel = "lstm"\n\nlr = 1\nBatch-Size = 4\neval_epochs = [1, 3]\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "run.toml").write_text(TEXT, encoding=encoding, newline=newline)
    assert read_settings(tmp_path / "run.toml") == {"model": "lstm", "lr": 1, "batch_size": 4, "eval_epochs": (1, 3)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes = 3", "unknown key `stpes`. Did you mean `steps`?"),
        ("learning_rate = 0.1", "Did you mean `lr`?"),
        ("xyz = 1", "The known ones: model, data"),
        ("ranks = 2", "command line, as --ranks"),
        ("[train]\nsteps = 3", "remove the line [train]"),
        ('steps = "3"', "`steps` is '3', but it must be a whole number. Leave the quotes out."),
        ("steps = true", "`steps` is True, but it must be a whole number."),
        ("steps = 0", "greater than 0"),
        ("lr = nan", "finite"),
        ("model = 3", "`model` is 3, but it must be text in quotes."),
        ('optimizer = "lion"', "'adamw', 'adam', 'sgd' or 'nesterov'"),
        ("shares = [1, -1]", "each entry must be greater than or equal to 0"),
        ("shares = [0, 0]", "All shares are zero"),
        ("batch_size = 0", "at least 1"),
        ('sync = "exact:speed=3"', "Unknown option 'speed'"),
        ('memory = "lots"', "such as '24GB'"),
        ("memory = true", "such as '24GB'"),
        ("experts = 1", "at least 2"),
        ("capacity = 0", "above 0"),
        ("ema = 1", "below 1"),
        ('override = ["head.*"]', "Can't read the override 'head.*'"),
        ('override = ["head.*:rate=1"]', "Can't read the override"),
        ("steps = 1\nepochs = 1", "Keep one"),
        ("save_every = 1\nsave-every = 2", "given twice"),
        ("version = 2", "Upgrade oddfleet"),
        ("model = gpt", "line 1"),
        ("steps = 1\nseed =\xa01\n", r"(at line 2, column 7) in 'seed =\xa01'"),
        ("steps = 1\nshares = [1,", "in 'shares = [1,'"),
        ("\0\1\2\3", "binary"),
    ],
)
def test_a_mistake_gets_the_file_the_key_and_the_fix(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text, encoding="utf-8")
    with pytest.raises(Error, match=rf"run\.toml.*{re.escape(message)}"):
        read_settings(tmp_path / "run.toml")


@pytest.mark.parametrize(("value", "text"), [("8e9", "8000000000.0"), ('["24GB", 1000]', "24GB,1000")])
def test_budgets_may_be_numbers_and_lists(tmp_path, value, text):
    (tmp_path / "run.toml").write_text(f"memory = {value}")
    assert read_settings(tmp_path / "run.toml") == {"memory": text}


def test_flags_give_lists_and_averages_as_text():
    flags = {"shares": "3, 1", "save_epochs": "all", "eval_epochs": "2", "ema": "0.9"}
    assert checked(flags) == {"shares": (3, 1), "save_epochs": "all", "eval_epochs": (2,), "ema": 0.9}
    with pytest.raises(Error, match=re.escape("--eval-epochs is 1,x, but each entry must be a whole number.")):
        checked({"eval_epochs": "1,x"})


@given(
    st.builds(
        Config,
        data=st.none() | st.text(st.characters(categories=["L", "P", "Z"]), min_size=1),
        lr=st.none() | st.floats(1e-9, 10),
        ema=st.sampled_from([None, 0.0, 0.5, "mean:restart=3"]),
        save_epochs=st.just("all") | st.lists(st.integers(1, 99)),
        override=st.lists(st.just("a.*:lr=0")),
        warmup=st.none() | st.integers(0, 5),
        augment=st.booleans(),
    )
)
def test_a_stored_config_reads_back_as_it_was(tmp_path_factory, config):
    path = tmp_path_factory.getbasetemp() / "stored.toml"
    path.write_text(to_toml(config), encoding="utf-8")
    assert Config(**read_settings(path)) == config


def test_the_manual_names_every_setting():
    manual = (Path(__file__).parents[3] / "docs" / "train.md").read_text(encoding="utf-8")
    assert [field.name for field in dataclasses.fields(Config) if f"`{field.name}`" not in manual] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = " + "[" * 100_000, "nested too deeply"),
        ("a = " + "{a = " * 100_000, "nested too deeply"),
        ("a" + ".a" * 100_000 + " = 1", "nested too deeply"),
        ("#" * 3_000_000, "the most for TOML"),
    ],
    ids=range(4),
)
def test_a_file_beyond_the_limits_is_refused(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    for read in (read_settings, read_fleet):
        with pytest.raises(Error, match=message):
            read(tmp_path / "run.toml")
