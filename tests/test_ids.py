"""Each worker collects the tests for itself, and the run ends at once unless they all find the same ids."""


def shows(name, value):
    """Backslashes are left out, because pytest escapes some ids twice."""
    return repr(value[:4])[2:-1].replace("\\", "") in name.replace("\\", "")


def test_no_id_is_made_from_bytes(request):
    """Bytes can hide the time of day, as a gzip header does. The workers then differ only now and then."""
    named = [
        item.nodeid
        for item in request.session.items
        if hasattr(item, "callspec")
        for value in item.callspec.params.values()
        if isinstance(value, bytes) and len(value) >= 4 and shows(item.callspec.id, value)
    ]
    assert not named, "Give these cases ids of their own"
