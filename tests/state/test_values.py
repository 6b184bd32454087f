import json
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from oddfleet.state.serialization import decode, encode

KEYS = st.one_of(st.sampled_from(["a", "$tensor", "$float", "/"]), st.integers(), st.tuples(st.integers()))
VALUES = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text()),
    lambda inner: st.one_of(
        st.lists(inner), st.lists(inner).map(tuple), st.dictionaries(KEYS, inner), st.lists(KEYS).map(Counter)
    ),
    max_leaves=10,
)


@given(VALUES)
def test_values_come_back_with_their_types_through_strict_json(value):
    assert repr(decode(json.loads(json.dumps(encode(value, "value", {}), allow_nan=False)), {})) == repr(value)
