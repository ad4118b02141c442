"""SeaweedFS, and stand-ins for S3 and Cloud Storage, behind a proxy that records requests and can make some fail."""

import contextlib
import http.client
import http.server
import logging
import os
import random
import re
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NamedTuple

PROXY_PORT, STORE_PORT = 9023, 9024
_PROXY = f"127.0.0.1:{PROXY_PORT}"
ENVIRONMENT = {
    "STORAGE_EMULATOR_HOST": f"http://{_PROXY}",
    "TENSORSTORE_GCS_HTTP_URL": f"http://{_PROXY}",
    "TENSORSTORE_GCS_BACKEND": "gcs",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "FSSPEC_GCS": '{"token": "anon"}',
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
    "AWS_ENDPOINT_URL": f"http://{_PROXY}",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    # So that no library looks for credentials on a cloud machine's metadata server.
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"], _PROXY),
    "no_proxy": "*",
}
SEAWEEDFS = Path(__file__).parents[2] / ".venv-seaweedfs/bin"
FAULTS = (500, 503, "reset", "lost answer", "half an answer")


class Request(NamedTuple):
    method: str
    url: str
    body: bytes
    agent: str
    fault: object = None

    @property
    def is_write(self):
        return self.method in ("PUT", "POST")


class Proxy(http.server.ThreadingHTTPServer):
    """`fault` takes a Request, and gives None, a status code, `stuck`, or one of FAULTS."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", PROXY_PORT), _Forwarder)
        self.one_at_a_time = threading.Lock()  # The real stores make a conditional write in one step. moto does not.
        self.reset()

    def reset(self):
        self.requests = []
        self.sent_bytes = 0
        self.fault = lambda request: None
        self.keeps_conditions = True

    def fail_at_random(self, share):
        chance = random.Random(0)
        self.fault = lambda request: chance.choice(FAULTS) if chance.random() < share else None

    def handle_error(self, *_):
        """Clients that are killed, or that give up, hang up. Any other error is the test's own."""
        if not isinstance(sys.exception(), OSError | ValueError):
            traceback.print_exc()
            os._exit(1)


class _Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, body, self.headers.get("User-Agent", ""))
        fault = self.server.fault(request)
        self.server.requests.append(request._replace(fault=fault))
        if isinstance(fault, int):
            return self.answer(fault, [("Content-Length", "0")], b"")
        if fault == "stuck":
            time.sleep(100)
        if fault in ("reset", "stuck"):
            return self.reset()
        response, content = self.ask_store(body)
        if fault == "lost answer":
            return self.reset()
        headers = [item for item in response.getheaders() if item[0].lower() not in ("connection", "transfer-encoding")]
        if not response.getheader("Content-Length"):
            headers.append(("Content-Length", str(len(content))))
        self.close_connection = fault == "half an answer"
        return self.answer(response.status, headers, content[: len(content) // 2] if fault else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def ask_store(self, body):
        dropped = ["expect"] if self.server.keeps_conditions else ["expect", "if-match", "if-none-match"]
        headers = {name: value for name, value in self.headers.items() if name.lower() not in dropped}
        with (
            self.server.one_at_a_time,
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", STORE_PORT)) as store,
        ):
            store.request(self.command, self.path, body, headers)
            response = store.getresponse()
            return response, response.read()

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.server.sent_bytes += len(content)
        self.wfile.write(content)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.connection.close()


@contextlib.contextmanager
def serving(store):
    """Yields the proxy of a store that has one empty bucket, named `bucket`."""
    stop = {"gcs-emulator": _start_gcs_emulator, "moto": _start_moto, "seaweedfs": start_seaweedfs}[store]()
    proxy = Proxy()
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    try:
        yield proxy
    finally:
        stop()


def start_seaweedfs():
    """Unlike moto it checks signatures, keeps empty folders, and answers a condition on a missing file with 412."""
    import botocore.config
    import botocore.session

    server = f"./weed server -dir=/tmp -ip=127.0.0.1 -master.telemetry=false -volume.max=20 -s3 -s3.port={STORE_PORT}"
    # Its sockets have fixed names in /tmp, so it gets a /tmp of its own.
    command = ["unshare", "--mount", "sh", "-c", f"mount -t tmpfs none /tmp && exec {server}"]
    process = subprocess.Popen(command, cwd=SEAWEEDFS, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    patient = botocore.config.Config(retries={"total_max_attempts": 12})
    client = botocore.session.get_session().create_client(
        "s3", endpoint_url=f"http://127.0.0.1:{STORE_PORT}", config=patient
    )
    client.create_bucket(Bucket="bucket")
    time.sleep(5)  # Two seconds after its start it replays its own log, which brings deleted files back.
    return process.kill


def _start_moto():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = ThreadedMotoServer("127.0.0.1", STORE_PORT, verbose=False)
    moto.start()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", STORE_PORT)) as store:
        store.request("PUT", "/bucket")
        assert store.getresponse().status == 200
    return moto.stop


def _start_gcs_emulator():
    """The emulator lacks a few things that the JSON API's reference describes, and that the clients count on."""
    from gcp_storage_emulator import server
    from gcp_storage_emulator.handlers import objects

    def with_generation(download):
        def handler(request, response, storage, *args, **kwargs):
            stored = storage.objects.get(request.params["bucket_name"], {}).get(request.params["object_id"])
            if stored and request.query.get("generation", [stored["generation"]]) != [stored["generation"]]:
                response.status = http.HTTPStatus.NOT_FOUND
                return
            download(request, response, storage, *args, **kwargs)
            if response.status < 300:
                response["x-goog-generation"] = stored["generation"]

        return handler

    def with_condition(upload):
        def handler(request, response, storage):
            name = request.query["name"][0] if "name" in request.query else request.data["meta"]["name"]
            stored = storage.objects.get(request.params["bucket_name"], {}).get(name, {"generation": "0"})
            if request.query.get("ifGenerationMatch", [stored["generation"]]) == [stored["generation"]]:
                upload(request, response, storage)
            else:
                assert request.data is not None  # This reads the body, which the sender waits for.
                response.status = http.HTTPStatus.PRECONDITION_FAILED

        return handler

    class Parser(server.BytesParser):
        def parsebytes(self, text):
            """gcsfs ends lines with a bare LF, and the emulator would take a file's last CR for part of that."""
            return super().parsebytes(re.sub(rb"\n(--[0-9a-f]{32}--)\Z", rb"\r\n\1", text))

    server.BytesParser = Parser
    download, objects.download = objects.download, with_generation(objects.download)
    for _, handlers in server.HANDLERS:
        handlers.update({method: objects.download for method, handler in handlers.items() if handler is download})
    objects._media_upload = with_condition(objects._media_upload)
    objects._multipart_upload = with_condition(objects._multipart_upload)
    socketserver.TCPServer.request_queue_size = 256
    emulator = server.create_server("127.0.0.1", STORE_PORT, in_memory=True, default_bucket="bucket")
    emulator.start()
    return emulator.stop
