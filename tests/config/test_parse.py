"""Syncs as text."""

import contextlib
import dataclasses
from typing import Literal, get_args, get_origin

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import oddfleet
from oddfleet.config.options import option_types
from oddfleet.config.settings import SYNCS, parse_sync
from oddfleet.config.syncs import CODECS, REDUCERS, ReducerOptions

VALUES = {
    bool: st.booleans(),
    int: st.integers(2, 16),
    float: st.floats(1e-9, 0.99),
    str: st.sampled_from(["0-1", "a.weight/b.bias"]),
}


@st.composite
def options(draw, classes, skipped=()):
    cls, values = draw(st.sampled_from(classes)), {}
    for name, (kind, *_) in option_types(cls).items():
        if name in skipped or draw(st.booleans()):
            continue
        if kind is ReducerOptions:
            inner = REDUCERS if name == "reducer" else CODECS
            values[name] = draw(options(inner, [field.name for field in dataclasses.fields(ReducerOptions)]))
        else:
            values[name] = draw(st.sampled_from(get_args(kind)) if get_origin(kind) is Literal else VALUES[kind])
    with contextlib.suppress(oddfleet.Error):
        return cls(**values)
    return reject()


@settings(max_examples=200)
@given(options(SYNCS) | options([oddfleet.DiLoCo, oddfleet.Choco, oddfleet.DeepSqueeze]))
def test_options_come_back_from_their_text(sync):
    assert parse_sync(str(sync)) == sync


@given(
    st.sampled_from(SYNCS), st.lists(st.sampled_from([*"=,:.1- ", "rank", "reducer", "compressor", "topk", "every"]))
)
def test_any_text_is_read_or_refused(cls, parts):
    with contextlib.suppress(oddfleet.Error):
        assert isinstance(parse_sync(f"{cls.name}:{''.join(parts)}"), cls)


def test_an_inner_method_takes_the_options_that_the_outer_one_lacks():
    expected = oddfleet.DiLoCo(every=30, reducer=oddfleet.TopK(fraction=0.01, bits=2))
    assert parse_sync("diloco:reducer=topk,fraction=0.01,every=30,bits=2") == expected
    assert parse_sync("deepsqueeze:compressor=qsgd,levels=3").compressor == oddfleet.QSGD(levels=3)
    own = parse_sync("diloco:reducer=my.Own,size=2,error_decay=0.5")
    assert own.reducer == oddfleet.Custom(reducer="my.Own", arguments="size=2", error_decay=0.5)
    assert parse_sync(str(own)) == own


@pytest.mark.parametrize("cls", [oddfleet.Choco, oddfleet.DeepSqueeze])
def test_a_default_compressor_takes_options_too(cls):
    default = cls().compressor
    for field in dataclasses.fields(default):
        if field.name in ("levels", "chunk", "rank"):
            changed = dataclasses.replace(default, **{field.name: 3})
            assert parse_sync(f"{cls.name}:{field.name}=3").compressor == changed
    assert parse_sync(f"{cls.name}:gamma=0.1").compressor == default


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *[
            (f"{name}:rank=0", f"rank of {name} takes a whole number, at least 1")
            for name in ("powersgd", "powergossip")
        ],
        ("diloco:reducer=svd,rank=-1", "rank of svd"),
        ("powersgd:fraction=0.1", "Unknown option 'fraction' of the sync powersgd. The known ones: .*rank"),
        ("gossip:rank=2", "Unknown option 'rank'"),
        ("diloco:rank=2", "Unknown option 'rank'"),
        ("diloco:reducer=topk,rank=2", "'rank' of the reducer topk.*Those of diloco itself"),
        ("diloco:reducer=gossip", "Unknown reducer 'gossip'"),
        ("diloco:reducer=topk:bits=1,bits=2", "given twice"),
        ("diloco:reducer=topk,momentum=0.9", "no meaning inside diloco"),
        ("diloco:every=4,fragments=2,delay=3", "no room"),
        ("choco:compressor=powersgd", "can't use the compressor powersgd"),
        ("intsgd:bits=16", "8 or 32"),
        ("topk:fraction=0", "above 0"),
        ("powerSGD", "Unknown sync 'powerSGD'. The known ones: .*powersgd"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(oddfleet.Error, match=message):
        parse_sync(text)
