import sys

import pytest

from tests import isolated

EMULATOR = "127.0.0.1:9023"
ANONYMOUS = {
    "STORAGE_EMULATOR_HOST": f"http://{EMULATOR}",
    "TENSORSTORE_GCS_HTTP_URL": f"http://{EMULATOR}",
    "TENSORSTORE_GCS_BACKEND": "gcs",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "FSSPEC_GCS": '{"token": "anon"}',
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
    # So that no library looks for credentials on a cloud machine's metadata server.
    "NO_GCE_CHECK": "true",
    **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"], EMULATOR),
    "no_proxy": "*",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "story",
    [
        "a_killed_run_resumes",
        "a_run_that_has_lost_its_lease_stops_and_leaves_the_others_in_place",
        "data_and_the_cache_may_be_in_the_bucket",
        "mistakes_are_named",
    ],
)
def test_in_a_bucket(tmp_path, story):
    code, output = isolated.run(sys.executable, "-m", "tests.bucket_story", story, tmp_path, env=ANONYMOUS)
    assert code == 0 and "all went well" in output, output
