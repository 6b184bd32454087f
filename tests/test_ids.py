"""Each worker collects the tests for itself, and the run ends at once unless they all find the same ids."""


def test_no_id_is_made_from_bytes(request):
    """Bytes can hide the time of day, as a gzip header does. The workers then differ only now and then."""
    named = [
        item.nodeid
        for item in request.session.items
        if hasattr(item, "callspec")
        for value in item.callspec.params.values()
        if isinstance(value, bytes) and value and repr(value[:4])[2:-1] in item.callspec.id
    ]
    assert not named, "Give these cases ids of their own"
