import pytest


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--nodes 2", "Add --join"),
        ("--join box:1", "--nodes 2:4"),
        ("--join box:1 --ray auto", "Keep one"),
        ("--join box:x --nodes 2", "Give HOST:PORT"),
        ("--join box:1 --nodes 2 --backend mpi", "no backend"),
        ("--join box:1 --nodes 2 --secret-file absent", "Can't read the secret in absent"),
        ("--join 0.0.0.0:1 --nodes 2", "means every interface"),
        ("--ray auto --trusted-network", "only for --join"),
        ("--secret-file script.py", "only for --join"),
        ("--ray auto --devices cpu", "Leave --devices out"),
        ("--ray auto --max-restarts -1", "0 or more"),
        ("--ray auto --ranks 0", "at least 1"),
    ],
)
@pytest.mark.parametrize("command", ["run {} script.py", "train {}"])
def test_a_mistake_is_found_before_any_machine_is_called(oddfleet, tmp_path, command, flags, words):
    (tmp_path / "script.py").touch()
    status, _, err = oddfleet(*command.format(flags).split())
    assert status == 2
    assert words in err
