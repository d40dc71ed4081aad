import base64
import http.client
import json
import logging
import os
import resource
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

import cachepipe
from cachepipe.cache.store import open_store
from cachepipe.cache.store.tokens import token_for
from cachepipe.config.storage import StorageSettings
from cachepipe.core.shuffling import permutation
from cachepipe.serving import registered_token
from tests.commands import contents, finish, free_port, metrics, run, start, wait_until
from tests.student.reference import assert_same_weights


@contextmanager
def serving(folder, port=0, token=None, **flags):
    variables = os.environ | ({"CACHEPIPE_TOKEN": token} if token else {})
    process = start("serve", folder, port=port, json=True, env=variables, **flags)
    try:
        yield json.loads(process.stdout.readline())["url"], process
    finally:
        if process.poll() is None:
            process.terminate()
            ran = finish(process)
            assert not token or token not in ran.err


def ask(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
    connection.request(method, path, headers=headers)
    with connection.getresponse() as response:
        return response.status, response.read()


def held_back(cache, tmp_path, units):
    """A growing copy of a cache, and the files that it still lacks, in their order of production."""
    growing = shutil.copytree(cache, tmp_path / "growing")
    names = [*(f"commits/{unit:08d}.json" for unit in permutation(4, 0)[units:]), "manifest.json"]
    for name in names:
        (growing / name).unlink()

    def arrive(name):
        shutil.copy(cache / name, tmp_path / "arriving").replace(growing / name)

    return growing, names, arrive


def test_only_the_caches_files_are_served_and_only_for_reading(own_cache, tmp_path):
    (tmp_path / "secret.txt").write_text("secret")
    for name in ("notes.txt", "shards/00000000-uncommitted.arrow", "_tmp/unfinished"):
        (own_cache / name).write_text("secret")
    shard = next(own_cache.glob("shards/00000001*.arrow"))
    with serving(own_cache, no_token=True) as (url, _):
        assert url.startswith("http://127.0.0.1:") and contents(url) == contents(own_cache)
        assert ask(url, f"/shards/{shard.name}", Range="bytes=10-19") == (206, shard.read_bytes()[10:20])
        for path in (
            "/notes.txt",
            "/shards/00000000-uncommitted.arrow",
            "/_tmp/unfinished",
            "/shards/",
            "/../secret.txt",
            "/assets/%2e%2e/%2e%2e/secret.txt",
        ):
            assert ask(url, path)[0] == 404
        assert [ask(url, "/plan.json", method)[0] for method in ("PUT", "DELETE", "HEAD")] == [405, 405, 200]
        assert ask(url, "/plan.json", Host="other.example")[0] == 403
        assert "Change --host or --port" in run("serve", own_cache, port=url.rpartition(":")[2], code=2).err


def test_a_token_guards_every_route_and_is_needed_beyond_loopback(cached, tmp_path, monkeypatch):
    assert "CACHEPIPE_TOKEN" in run("serve", cached(), host="0.0.0.0", code=2).err
    with serving(cached(), token="open-sesame") as (url, _):
        assert {ask(url, path, Authorization="Bearer wrong")[0] for path in ("/", "/status", "/plan.json")} == {401}
        assert "CACHEPIPE_TOKEN" in run("inspect", url, code=1).err
        assert ask(url, "/status", Authorization="Basic " + base64.b64encode(b"anyone:open-sesame").decode())[0] == 200
        monkeypatch.setenv("CACHEPIPE_TOKEN", "open-sesame")
        inspected = run("inspect", url)
        assert inspected["ok"] and "open-sesame" not in inspected.out + inspected.err
        assert not any(b"open-sesame" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        monkeypatch.setenv("HOME", str(tmp_path / "another-node"))
        assert "CACHEPIPE_TOKEN_ORIGIN" in run("inspect", url, code=1).err
        monkeypatch.setenv("CACHEPIPE_TOKEN_ORIGIN", url)
        assert run("inspect", url)["ok"]


def test_by_default_only_the_user_who_serves_can_read_even_across_a_restart(cached, tmp_path):
    port, tokens = free_port(), tmp_path / ".cache/cachepipe/tokens"
    with serving(cached(), port) as (url, _):
        assert {ask(url, path)[0] for path in ("/", "/status", "/plan.json")} == {401}
        (file,) = tokens.iterdir()
        first = file.read_text()
        assert tokens.stat().st_mode & 0o777 == 0o700 and len(first) == 64
        assert ask(url, "/status", Authorization=f"Bearer {first}")[0] == 200
        store = open_store(url, StorageSettings())
        assert store.read("plan.json") and contents(f"http://localhost:{port}") == contents(cached())
    assert not list(tokens.iterdir())
    with serving(cached(), port):
        assert file.read_text() != first and store.read("plan.json")


def test_a_server_in_this_process_is_read_by_default_and_leaves_nothing_when_closed(cached, tmp_path):
    handler = logging.FileHandler(tmp_path / "own.log", "w")
    with cachepipe.serve(cached(), port=0) as first, cachepipe.serve(cached(hidden="final"), port=0) as second:
        assert contents(first.url) == contents(cached()) and ask(first.url, "/status")[0] == 401
        first.close()
        first.wait()
        assert not Path(first.token_file).exists() and cachepipe.open_cache(second.url).counts.hidden == ["final"]
        with cachepipe.serve(cached(), port=int(first.url.rpartition(":")[2]), no_token=True) as again:
            status = json.loads(ask(again.url, "/status")[1])
    counts = cachepipe.open_cache(cached()).counts.model_dump(exclude={"location", "hidden", "teachers"})
    assert again.url == first.url and status == counts | {"units": 4, "committed_units": 4}
    assert not Path(second.token_file).exists() and not handler.stream.closed
    handler.close()


def test_a_server_that_is_never_closed_runs_until_its_program_exits(cached, tmp_path):
    script = (
        "import cachepipe, gc, os\n"
        f"file = cachepipe.serve({str(cached())!r}, port=0).token_file\n"
        "gc.collect(); assert os.path.exists(file)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, timeout=60).stderr == b""
    assert not list((tmp_path / ".cache/cachepipe/tokens").iterdir())


def test_a_busy_server_drops_no_connection_of_another_server(cached, monkeypatch):
    def connect(server):
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
        connection.connect()
        return closing(connection)

    def status(connection):
        connection.request("GET", "/status")
        with connection.getresponse() as response:
            return json.load(response)

    monkeypatch.setattr("cachepipe.serving._descriptor_limit", lambda: 2)  # room for one connection on each server
    serve = partial(cachepipe.serve, cached(), port=0, no_token=True)
    with serve() as quiet, serve() as busy, connect(quiet) as oldest, connect(busy) as idle:
        assert status(oldest) == status(idle)
        with connect(busy) as newest:
            assert status(newest) == status(oldest) and idle.sock.recv(1) == b""


def test_a_shared_home_tells_other_nodes_the_origin_but_not_a_loopback_token(monkeypatch):
    monkeypatch.setenv("CACHEPIPE_TOKEN", "chosen")
    monkeypatch.setattr(socket, "gethostname", lambda: "teacher")
    with registered_token("0.0.0.0", 8000, "chosen"), registered_token("127.0.0.1", 8001, None) as generated:
        assert (token_for("http://127.0.0.1:8000"), token_for("http://127.0.0.1:8001")) == ("chosen", generated)
        monkeypatch.setattr(socket, "gethostname", lambda: "student")
        assert token_for("http://teacher:8000/plan.json") == "chosen"
        others = ("http://127.0.0.1:8000", "http://127.0.0.1:8001", "http://teacher:8001", "https://teacher:8000")
        assert not any(map(token_for, others))


@pytest.mark.slow
def test_the_status_follows_a_growing_cache(cached, tmp_path):
    growing, names, arrive = held_back(cached(), tmp_path, 1)
    with serving(growing, no_token=True) as (url, _):
        status = json.loads(ask(url, "/status")[1])
        assert (status["complete"], status["committed_units"], status["units"], status["documents"]) == (False, 1, 4, 6)
        assert run("inspect", url)["committed_units"] == 1
        page = ask(url, "/")[1].decode()
        assert '<progress value="1" max="4">' in page and "refresh" in page and "rows.jsonl:" in page
        for name in names:
            arrive(name)
        status = json.loads(ask(url, "/status")[1])
        assert (status["complete"], status["documents"]) == (True, 24)


def test_following_names_the_unit_that_never_came(cached, saved, tmp_path):
    growing, names, _ = held_back(cached(), tmp_path, 2)
    flags = {"manifest": growing, "student": saved(seed=1), "out": tmp_path / "run", "steps": 9}
    assert "--follow" in run("train", code=1, **flags).err
    assert names[0] in run("train", code=1, follow=True, set={"train.follow_timeout": 0.2}, **flags).err


@pytest.mark.parametrize("through_server", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_following_gives_the_weights_of_training_afterwards(through_server, cached, saved, tmp_path):
    """Through a server, that server is killed in mid-run and started again."""
    flags = {"student": saved(seed=1), "steps": 14, "batch_tokens": 100, "lr": 0.01, "set": {"train.shuffle_units": 1}}
    run("train", manifest=cached(), out=tmp_path / "afterwards", **flags)
    growing, names, arrive = held_back(cached(), tmp_path, 2)
    out, port, over = tmp_path / "following", free_port(), threading.Event()

    def supply():
        for name in names:
            time.sleep(0.3)
            arrive(name)

    def teacher_node():
        def started():
            return (out / "metrics.jsonl").exists() and metrics(out)

        if not through_server:
            wait_until(started)
            return supply()
        with serving(growing, port) as (_, first):
            wait_until(started)
            first.kill()
            first.communicate()
        supply()
        with serving(growing, port):
            over.wait(120)

    (node := threading.Thread(target=teacher_node, daemon=True)).start()
    try:
        run("train", manifest=f"http://127.0.0.1:{port}" if through_server else growing, follow=True, out=out, **flags)
    finally:
        over.set()
        node.join(60)
    assert_same_weights(out, tmp_path / "afterwards")


@pytest.mark.slow
def test_half_sent_requests_are_dropped_and_lock_no_reader_out(cached):
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (128, 128))
    words = [sys.executable, "-m", "cachepipe", "serve", cached(), "--port", "0", "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=limit) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            clients = [socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 60) for _ in range(130)]
            for number, client in enumerate(clients):
                with suppress(ConnectionError):
                    whole = b"GET /status HTTP/1.1\r\nHost: localhost\r\n\r\n" * (number % 2)
                    client.sendall(whole + b"GET /status HTTP/1.1\r\nHost: loc")
            assert contents(url) == contents(cached())
            for client in clients:
                with client, suppress(ConnectionResetError):
                    while client.recv(4096):  # this times out unless the server hangs up
                        pass
        finally:
            server.terminate()
        assert b"Traceback" not in server.stderr.read()
