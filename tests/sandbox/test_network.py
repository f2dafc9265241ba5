import shutil
import socket
import ssl

import pytest
import trustme

from tests import servers

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


@pytest.fixture(params=["overlay"])
def mechanism(request):
    return request.param


@pytest.fixture
def server():
    with servers.bucket() as server:
        yield server


@pytest.fixture
def secure(tmp_path):
    """Its authority's certificate is in `roots`."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "roots.pem")
    with servers.bucket(context) as server:
        server.roots = str(tmp_path / "roots.pem")
        yield server


@pytest.mark.parametrize("mechanism", ["overlay", "landlock", "mirror", "python"])
def test_reads_arrive_and_writes_do_not(trials, server, secure):
    output = trials.run(f"""
        import http.client, ssl
        context = ssl.create_default_context(cafile={secure.roots!r})
        for link in (http.client.HTTPConnection({server.host!r}),
                     http.client.HTTPSConnection({secure.host!r}, context=context)):
            for method, body in [("GET", None), ("PUT", bytes(10**6)), ("HEAD", None),
                                 ("PUT", iter([b"a", b"b"])), ("DELETE", None), ("POST", b"q")]:
                link.request(method, "/last.pt", body)
                reply = link.getresponse()
                print(reply.status, len(reply.read()) > 100)
    """)
    assert output.splitlines() == 2 * ["200 True", *4 * ["200 False"], "403 False"]
    assert server.requests == secure.requests == ["GET /last.pt", "HEAD /last.pt"]
    assert f"`--allow-network {server.host}`" in trials.denials[0].message
    assert not any(denial.stops for denial in trials.denials)


def test_a_server_that_the_script_would_not_trust_is_not_trusted_for_it(trials, secure):
    code = f"""
        import ssl, urllib.request
        urllib.request.urlopen({secure.url!r}, context=ssl.{{}}()).read()
    """
    trials.run(code.format("create_default_context"), status=1)
    assert (secure.requests, trials.denials[0].stops) == ([], True)
    trials.run(code.format("_create_unverified_context"))
    assert secure.requests == ["GET /"]


def test_asyncio_downloads(trials, secure):
    trials.environment["SSL_CERT_FILE"] = secure.roots
    output = trials.run(f"""
        import asyncio

        async def get():
            reader, writer = await asyncio.open_connection(*{secure.host.split(":")}, ssl=True)
            writer.write(b"GET / HTTP/1.1\\r\\nConnection: close\\r\\n\\r\\n")
            return await reader.read()

        print(asyncio.run(get()).count(b"weights"))
    """)
    assert int(output) == servers.CONTENT.count(b"weights")


@needs_curl
@pytest.mark.parametrize("mechanism", ["overlay", "mirror"])
def test_a_program_downloads_and_does_not_upload(trials, secure):
    trials.environment["CURL_CA_BUNDLE"] = secure.roots
    output = trials.run(f"""
        os.system("curl -sSO {secure.url}/set && curl -sS -o reply -T notes.txt {secure.url}/a")
        print(os.path.getsize("set"))
    """)
    assert (int(output), secure.requests) == (len(servers.CONTENT), ["GET /set"])
    assert "uploads to" in trials.denials[0].message
    assert ".py" in trials.denials[0].stack


@pytest.mark.parametrize("allowed", [False, True])
def test_boto3_uploads_only_where_it_is_allowed(trials, server, allowed):
    pytest.importorskip("boto3")
    trials.hosts = [server.host] * allowed
    trials.run(f"""
        import boto3, io
        keys = dict(aws_access_key_id="a", aws_secret_access_key="b", region_name="c")
        s3 = boto3.client("s3", endpoint_url={server.url!r}, **keys)
        s3.upload_file("notes.txt", "bucket", "last.pt")
        if not {allowed}:
            s3.upload_fileobj(io.BytesIO(bytes(20 * 2**20)), "bucket", "in-parts.pt")
            s3.delete_objects(Bucket="bucket", Delete={{"Objects": [{{"Key": "old.pt"}}]}})
    """)
    assert server.requests == ["PUT /bucket/last.pt"] * allowed


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
def test_a_database_gets_nothing_unless_it_is_allowed(trials, family, allowed):
    with servers.database(family == "AF_UNIX" and str(trials.shared / "db")) as database:
        address = database.server_address
        name = address if family == "AF_UNIX" else f"127.0.0.1:{address[1]}"
        trials.hosts = [name] * allowed
        trials.run(f"""
            import socket
            link = socket.socket(socket.{family})
            link.connect({address!r})
            assert link.recv(5) == b"ready"
            link.sendall(b"GET best\\r\\n")
            try:
                link.recv(1)
            except ConnectionError:
                pass
        """)
    assert database.requests == [b"GET best\r\n"] * allowed
    stops = [f"--allow-network {name}`" in one.message for one in trials.denials if one.stops]
    assert stops == [True] * (not allowed)


def test_datagrams_are_lost_and_a_closed_port_still_refuses(trials):
    with socket.socket(type=socket.SOCK_DGRAM) as statsd, socket.socket() as closed:
        statsd.bind(("127.0.0.1", 0)), closed.bind(("127.0.0.1", 0))
        trials.run(f"""
            import contextlib, errno, socket
            link = socket.socket(type=socket.SOCK_DGRAM)
            assert link.sendto(b"loss:1", {statsd.getsockname()}) == 6
            link.connect({statsd.getsockname()})
            assert link.getsockname()[0] == "127.0.0.1"
            with contextlib.suppress(OSError):
                link.send(b"loss:2")
            assert socket.socket().connect_ex({closed.getsockname()}) == errno.ECONNREFUSED
        """)
        with pytest.raises(BlockingIOError):
            statsd.recv(10, socket.MSG_DONTWAIT)


def test_a_trial_talks_freely_to_itself(trials):
    trials.run("""
        import socket
        with socket.create_server(("127.0.0.1", 0)) as door:
            if not os.fork():
                socket.create_connection(door.getsockname()).sendall(b"gradients")
                os._exit(0)
            assert door.accept()[0].recv(9) == b"gradients"
    """)


@pytest.mark.parametrize("mechanism", ["mirror"])
def test_the_hub_gets_no_upload_and_still_serves_downloads(trials, server):
    pytest.importorskip("huggingface_hub")
    trials.environment["HF_ENDPOINT"] = server.url
    trials.run("""
        import huggingface_hub as hub

        repo = hub.create_repo("model", token="token").repo_id
        assert repo.endswith("/model")
        job = hub.HfApi().upload_folder(repo_id=repo, folder_path="out", run_as_future=True)
        assert repo in job.result().commit_url
        hub.upload_file(path_or_fileobj=b"data", path_in_repo="file", repo_id=repo)
        hub.delete_repo(repo)
        hub.hf_hub_download("someone/model", "weights", local_dir="pretrained")
    """)
    assert server.requests[-1].startswith("GET /someone/model/resolve/")
    assert {request.split()[0] for request in server.requests} <= {"HEAD", "GET"}


@pytest.mark.parametrize("mechanism", ["mirror"])
def test_a_trackers_explicit_online_mode_is_overridden(trials):
    (trials.work / "wandb.py").write_text("def init(project, mode=None):\n    print(project, mode)")
    trials.environment["WANDB_MODE"] = "online"
    output = trials.run("""
        sys.path.insert(0, os.getcwd())
        from wandb import init
        init("first", mode="online")
        init("second", "online")
        print(os.environ["WANDB_MODE"])
    """)
    assert output.split() == ["first", "disabled", "second", "disabled", "disabled"]
