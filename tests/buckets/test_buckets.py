import sys

import pytest

from tests import isolated
from tests.buckets import stores


@pytest.mark.slow
@pytest.mark.parametrize("store", ["gcs-emulator", "moto"])
@pytest.mark.parametrize(
    "story",
    [
        "a_killed_run_resumes",
        "two_hosts_resume_after_a_kill_while_a_tenth_of_the_requests_fail",
        "one_host_stops_and_resumes_while_a_tenth_of_the_requests_fail",
        "a_check_leaves_a_live_run_alone",
        "a_store_that_refuses_to_read_is_not_damage",
        "of_two_starts_that_race_one_is_admitted",
        "a_lease_outlasts_a_stuck_request_and_a_lost_answer",
        "a_run_that_has_lost_its_lease_stops_and_leaves_the_others_in_place",
        "long_logs_are_uploaded_in_parts_while_training_goes_on",
        "old_checkpoints_are_found_and_removed_cheaply_and_wholly",
        "data_and_the_cache_may_be_in_the_bucket",
        "the_guide_takes_parquet_from_the_bucket_to_a_mixture_run",
        "large_data_is_read_by_ranges_and_copied_only_once_that_pays",
        "a_file_keeps_its_last_bytes",
        "mistakes_are_named",
    ],
)
def test_in_a_bucket(tmp_path, story, store):
    assert_goes_well(tmp_path, story, store)


@pytest.mark.slow
def test_a_store_that_speaks_s3_may_ignore_conditions(tmp_path):
    assert_goes_well(tmp_path, "a_store_that_ignores_conditions_admits_one_run_and_resumes_it", "moto")


@pytest.mark.slow
@pytest.mark.parametrize(
    "story",
    [
        "a_killed_run_resumes",
        "two_hosts_resume_after_a_kill_while_a_tenth_of_the_requests_fail",
        "of_two_starts_that_race_one_is_admitted",
        "a_removed_folder_is_gone_at_once",
    ],
)
def test_in_seaweedfs(tmp_path, story):
    if not stores.SEAWEEDFS.exists():
        pytest.skip("this needs SeaweedFS, which .ci/run installs if it finds micromamba")
    assert_goes_well(tmp_path, story, "seaweedfs")


def assert_goes_well(tmp_path, story, store):
    env = stores.ENVIRONMENT | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    (tmp_path / "story").mkdir()
    command = [sys.executable, "-m", "tests.buckets.stories", story, store, tmp_path / "story"]
    code, output = isolated.run(*command, env=env, seconds=600)
    assert code == 0 and "all went well" in output, output
