import sys

import pytest

from tests import isolated
from tests.buckets import stores

pytestmark = pytest.mark.slow

TWO_HOSTS = "two_hosts_resume_after_a_kill_while_a_tenth_of_the_requests_fail"
# The stories of one group share a process, since that takes long to start.
GROUPS = {
    "leases": [
        "a_file_keeps_its_last_bytes",
        "mistakes_are_named",
        "of_two_starts_that_race_one_is_admitted",
        "a_lease_outlasts_a_stuck_request_and_a_lost_answer",
        "a_run_that_has_lost_its_lease_stops_and_leaves_the_others_in_place",
    ],
    "checkpoints": [
        "old_checkpoints_are_found_and_removed_cheaply_and_wholly",
        "a_store_that_refuses_to_read_is_not_damage",
        "one_host_stops_and_resumes_while_a_tenth_of_the_requests_fail",
        "a_killed_run_resumes",
    ],
    "data": ["data_and_the_cache_may_be_in_the_bucket", "large_data_is_read_by_ranges_and_copied_only_once_that_pays"],
}
# These make no kind of request that the others do not, so one store is enough. Two hosts save in each.
ON_ONE_STORE = {
    ("gcs-emulator", "leases"): ["a_check_leaves_a_live_run_alone"],
    ("gcs-emulator", "checkpoints"): ["long_logs_are_uploaded_in_parts_while_training_goes_on"],
    ("gcs-emulator", "data"): ["the_guide_takes_parquet_from_the_bucket_to_a_mixture_run"],
    ("moto", "leases"): ["a_store_that_ignores_conditions_admits_one_run_and_resumes_it"],
    ("moto", "checkpoints"): [TWO_HOSTS],
}


@pytest.mark.parametrize("store", ["gcs-emulator", "moto"])
@pytest.mark.parametrize("group", GROUPS)
def test_in_a_bucket(tmp_path, group, store):
    assert_go_well(tmp_path, store, *GROUPS[group], *ON_ONE_STORE.get((store, group), []))


def test_in_seaweedfs(tmp_path):
    if not stores.SEAWEEDFS.exists():
        pytest.skip("this needs SeaweedFS, which .ci/run installs if it finds micromamba")
    stories = ["a_removed_folder_is_gone_at_once", "of_two_starts_that_race_one_is_admitted", "a_killed_run_resumes"]
    assert_go_well(tmp_path, "seaweedfs", *stories, TWO_HOSTS)


def assert_go_well(folder, store, *stories):
    command = [sys.executable, "-um", "tests.buckets.stories", store, folder, *stories]
    code, output = isolated.run(*command, env=stores.ENVIRONMENT, seconds=900)
    print(output)
    assert code == 0 and output.count(" went well, in ") == len(stories)
