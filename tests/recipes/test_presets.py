import pytest

from tests import presets, runs

# An average that suits the full run is too slow for three steps.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:after 3 steps at decay")]


@pytest.mark.parametrize("name", presets.NAMES)
def test_a_preset_stops_and_resumes_also_on_other_devices_with_no_refusal_or_warning(tmp_path, name):
    config, data = presets.small(name, tmp_path)
    for stop, keys in ((1, {}), (2, {}), (3, {"mesh": {"data": 2}})):
        assert runs.train(config | {"batch_size": 32} | keys, tmp_path / "run", stop, train_data=data).step == stop
    assert [list(changes) for _, changes in runs.history(tmp_path / "run")] == [[], [], ["mesh.data"]]
