import sys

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


def test_a_run_in_a_bucket_is_killed_and_resumes_with_its_data_and_cache_there(tmp_path):
    code, output = isolated.run(sys.executable, "-m", "tests.bucket_story", tmp_path, env=ANONYMOUS)
    assert code == 0 and "all went well" in output, output
