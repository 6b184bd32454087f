import dataclasses
import subprocess
import sys

import pytest

import oddfleet
from oddfleet.config.settings import parse_ema, parse_layout, parse_sync


def test_text_and_classes_say_the_same():
    assert parse_layout("data") == parse_layout(oddfleet.Data()) == oddfleet.Data()
    assert parse_sync(" exact: bucket_mb = 4, ") == oddfleet.Exact(bucket_mb=4)
    assert parse_ema(0.9) == parse_ema("decay:rate=0.9") == oddfleet.Decay(rate=0.9)
    assert parse_ema(str(oddfleet.Mean(restart=5))) == oddfleet.Mean(restart=5)


def test_options_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        oddfleet.Exact().bucket_mb = 1


@pytest.mark.parametrize(
    ("parse", "value", "message"),
    [
        (parse_layout, "data:replicas=2", "The known ones: ranks, activations"),
        (parse_layout, oddfleet.Exact(), "The known ones: auto, data"),
        (parse_sync, None, "Unknown sync"),
        (parse_sync, "exact:bucket_mb", "takes a number, above 0"),
        (parse_sync, "exact:bucket_mb=nan", "above 0, not nan"),
        (parse_sync, "exact:bucket_mb=1,bucket_mb=2", "given twice"),
        (parse_ema, "mean:restart=1.5", "takes a whole number"),
        (parse_ema, 1, "below 1"),
        (parse_ema, True, "below 1"),
    ],
)
def test_mistakes_are_named(parse, value, message):
    with pytest.raises(oddfleet.Error, match=message):
        parse(value)


def test_importing_the_package_starts_nothing():
    code = "import sys, threading, oddfleet; print('torch' in sys.modules, threading.active_count())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "1"]
