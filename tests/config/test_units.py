import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddfleet.config.units import (
    format_bandwidth,
    format_bytes,
    format_flops,
    format_seconds,
    read_bandwidth,
    read_bytes,
    read_flops,
    read_seconds,
)


@pytest.mark.parametrize(
    ("read", "texts", "expected"),
    [
        (read_bytes, ["24GB", "24 gb", " 24 G ", "24\N{NO-BREAK SPACE}GB", "2.4e10", "24000 MB"], 24e9),
        (read_bytes, ["24 GiB", "24gib", "24Gi"], 24 * 2**30),
        (read_bandwidth, ["1 Gbit/s", "1Gbps", "1 gbps", "1 Gb/s", "1GbE", "1000 mbit", "1 GBit/s"], 125e6),
        (read_bandwidth, ["125 MB/s", "125MBps", "125 MByte/s", "0.125 GB / sec"], 125e6),
        (read_flops, ["82.6 TFLOP/s", "82.6 TFLOPS", "82600gflops"], 82.6e12),
        (read_seconds, ["30 ms", "0.03s", "30000 us", "30000 µs"], 0.03),
    ],
)
def test_usual_spellings_read_as_meant(read, texts, expected):
    assert [read(text) for text in texts] == pytest.approx([expected] * len(texts))


@pytest.mark.parametrize(
    ("read", "values"),
    [
        (read_bytes, ["24 Gbit", "24 GB/s", "0GB", "-1GB", "1e999GB", "1,5 GB", "", 24, None]),
        (read_bandwidth, ["1 GB", "1 gb/s", "100 MBPS", "1000", "1,000 Mbit/s", "0 Gbit/s", "fast", 1000]),
        (read_flops, ["82", "82 GB", "82 TOPS"]),
        (read_seconds, ["30", "30 m", "-1 ms", 30]),
    ],
)
def test_wrong_or_ambiguous_units_are_refused_with_an_example(read, values):
    for value in values:
        with pytest.raises(ValueError, match='such as "'):
            read(value)


@given(st.floats(2, 1e17))
def test_what_is_printed_reads_back(value):
    for write, read in [(format_bytes, read_bytes), (format_bandwidth, read_bandwidth), (format_flops, read_flops)]:
        assert read(write(value)) == pytest.approx(value, rel=0.006)
    assert read_seconds(format_seconds(1 / value)) == pytest.approx(1 / value, rel=0.006)
