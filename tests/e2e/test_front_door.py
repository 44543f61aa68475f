"""How a request finds its worker, who may send one, and what each side learns of the other."""

import json
import os
import signal
import sys

import pytest
from support.server import wait_for, write_config

openai = pytest.importorskip("openai")

PREFLIGHT = {
    "Origin": "https://app.example",
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization",
}
FASTAPI_APP = """
import os, fastapi, uvicorn
app = fastapi.FastAPI(title="inner")
@app.post("/items/")
def items():
    return ["one"]
uvicorn.run(app, port=int(os.environ["PORT"]))
"""


def client_of(server, key="unused"):
    return openai.OpenAI(base_url=server.url + "/v1", api_key=key, max_retries=0)


def test_a_model_is_named_in_json_a_form_or_the_query(serving, mirror, tiny_engine):
    workers = {"chat": tiny_engine | {"models": ["gpt-4o"]}, "a": mirror("a", models=["base", "org/adapter"])}
    server = serving(workers | {"ears": mirror("ears")}, limits={"max_body": "1MiB"})
    client = client_of(server)
    assert [model.id for model in client.models.list()] == ["chat", "gpt-4o", "base", "org/adapter", "ears"]
    assert client.models.retrieve("org/adapter").id == "org/adapter"
    assert client.completions.create(model="gpt-4o", prompt="A", max_tokens=1).usage.completion_tokens == 1

    heard = client.audio.transcriptions.create(model="ears", file=("a.wav", bytes(3 << 20)))
    assert heard.name == "ears" and heard.bytes > 3 << 20
    model_last = [("file", ("a.wav", bytes(1 << 19))), ("model", (None, "base"))]
    assert server.http.post("/v1/audio/transcriptions", files=model_last).json()["name"] == "a"
    assert server.http.post("/v1/embeddings", json={"input": "x" * (1 << 19), "model": "ears"}).json()["name"] == "ears"
    assert server.get("/props?model=org%2Fadapter")["name"] == "a"
    assert server.http.post("/raw?model=ears", content=b"\0no JSON").json()["name"] == "ears"
    assert server.http.get("/props?model=nobody").json()["error"]["code"] == "model_not_found"

    server.cli("stop", "a")
    statuses = {name: server.http.get(f"/health/ready/{name}").status_code for name in ["chat", "a", "nobody"]}
    assert statuses == {"chat": 200, "a": 503, "nobody": 404}


def test_any_key_opens_the_door_and_no_program_sees_it(serving, mirror, tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfone\r\n\r\ntwo\rthree\n")
    server = serving({"app": mirror()}, api_key_file="keys")
    for wrong in [{}, {"x-api-key": "on"}, {"x-api-key": ""}, {"Authorization": "one"}]:
        assert server.http.get("/", headers=wrong).status_code == 401
    for right in [{"x-api-key": "one"}, {"Authorization": "bearer two"}]:
        assert not {"x-api-key", "authorization"} & set(server.http.get("/", headers=right).json()["headers"])
    both = {"x-api-key": "two", "Authorization": "Bearer the program's"}
    assert server.http.get("/", headers=both).json()["headers"]["authorization"] == "Bearer the program's"


@pytest.mark.parametrize(("trusted", "seen"), [("10.0.0.0/8", "127.0.0.1"), ("127.0.0.1", "192.0.2.1, 127.0.0.1")])
def test_only_a_trusted_proxy_names_the_client(serving, mirror, trusted, seen):
    server = serving({"app": mirror()}, trusted_proxies=[trusted])
    assert server.http.get("/", headers={"X-Forwarded-For": "192.0.2.1"}).json()["headers"]["x-forwarded-for"] == seen


def test_a_preflight_needs_no_key_and_wakes_nothing(serving, mirror):
    server = serving({"ui": mirror("ui", path_prefix="/ui"), "llm": mirror("llm")}, api_key="secret")
    assert server.http.options("/ui/x", headers=PREFLIGHT).json()["name"] == "ui"
    assert server.http.options("/v1/chat/completions", headers=PREFLIGHT).json()["name"] == "llm"
    assert server.http.options("/ui/x").status_code == 401
    assert server.http.request("OPTIONS", "/ui/x", headers=PREFLIGHT, content="smuggled").status_code == 401
    server.cli("park", "llm")
    assert server.http.options("/v1/chat/completions", headers=PREFLIGHT).status_code == 204
    assert server.states()["llm"] == "parked"


def test_only_allowed_origins_may_use_the_engine(serving, tiny_engine):
    server = serving({"chat": tiny_engine}, api_key="secret", allowed_origins=["https://app.example"])
    allowed = server.http.options("/v1/completions", headers=PREFLIGHT)
    assert (allowed.status_code, allowed.headers["access-control-allow-headers"]) == (204, "authorization")
    assert server.http.options("/v1/completions", headers=PREFLIGHT | {"Origin": "https://other"}).status_code == 403

    def post(origin, key):
        request = {"prompt": "A", "max_tokens": 1, "stream": True}
        return server.http.post("/v1/completions", json=request, headers={"Origin": origin, "x-api-key": key})

    stream, refusal = post("https://app.example", "secret"), post("https://app.example", "wrong")
    assert (stream.status_code, refusal.status_code, stream.headers["x-accel-buffering"]) == (200, 401, "no")
    assert all(each.headers["access-control-allow-origin"] == "https://app.example" for each in (stream, refusal))
    assert "access-control-allow-origin" not in post("https://other", "secret").headers


def test_fastapi_redirects_and_documents_itself_under_a_prefix(serving, mirror):
    inner = mirror(command=[sys.executable, "-c", FASTAPI_APP], path_prefix="/embed")
    server = serving({"embed": inner, "other": mirror()})
    followed = server.http.post("/embed/items", follow_redirects=True)
    assert (followed.url.path, followed.json()) == ("/embed/items/", ["one"])
    assert "url: '/openapi.json'" in server.http.get("/embed/docs").text
    assert server.http.get("/openapi.json").status_code == 404
    from_the_page = {"Referer": server.url + "/embed/docs"}
    assert server.http.get("/openapi.json", headers=from_the_page).json()["info"]["title"] == "inner"
    assert server.http.post("/items/", headers=from_the_page).json() == ["one"]
    assert server.http.post("/x", json={"model": "other"}, headers=from_the_page).json()["name"] == "app"


def test_a_client_gets_an_id_in_place_of_a_workers_output(program):
    server = program(command=[sys.executable, "-S", "-c", "raise SystemExit('password hunter2')"], restart_limit=0)
    wait_for(lambda: server.worker()["state"] == "failed", "the failure")
    refusals = [server.http.post("/v1/completions", json={}) for _ in range(3)]
    assert all(each.status_code == 503 and "hunter2" not in each.text for each in refusals)
    assert "hunter2" in server.cause_of(refusals[0].text)
    assert len(server.events("request_failed")) == 1


@pytest.mark.parametrize(("keys", "code"), [({}, "worker_fault"), ({"request_timeout": "2s"}, "request_timeout")])
def test_a_stream_that_is_cut_raises_in_the_openai_client(serving, mirror, keys, code):
    server = serving({"app": mirror(**keys)})
    stream = client_of(server).completions.create(model="app", prompt="A", stream=True)
    assert next(stream).choices[0].text == "one"
    if not keys:
        os.kill(server.wait(), signal.SIGKILL)
    with pytest.raises(openai.APIError) as raised:
        next(stream)
    assert raised.value.code == code and server.cause_of(raised.value.message)


def test_a_request_that_outlasts_its_timeout_gets_a_504(serving, mirror):
    server = serving({"app": mirror(request_timeout="100ms")})
    assert server.http.get("/wait").status_code == 504
    assert server.worker()["requests"]["running"] == 0


def test_the_access_log_has_a_line_for_each_request_and_no_secret(serving, mirror):
    server = serving({"app": mirror()}, access_log=True, api_key="hunter2")
    server.http.get('/a"b?token=hunter2', headers={"x-api-key": "hunter2"})
    server.http.post("/c")
    log = server.state / "access.jsonl"
    wait_for(lambda: '"/c"' in log.read_text(), "the last line")
    lines = [json.loads(line) for line in log.read_text().splitlines()][-2:]
    rows = [(line["client"], line["method"], line["worker"], line["status"]) for line in lines]
    assert rows == [("127.0.0.1", "GET", "app", 200), ("127.0.0.1", "POST", None, 401)]
    assert "hunter2" not in log.read_text()


@pytest.mark.parametrize(("prompt", "status"), [("finish", 200), ("go on", 499)])
def test_a_client_that_hangs_up_has_left_only_if_it_lacks_the_last_event(serving, mirror, prompt, status):
    server = serving({"app": mirror(preset="vllm")}, access_log=True)
    with server.http.stream("POST", "/v1/completions", json={"prompt": prompt, "stream": True}) as response:
        assert ("[DONE]" in next(response.iter_text())) == (status == 200)
    log = server.state / "access.jsonl"
    wait_for(lambda: "/v1/completions" in log.read_text(), "its line")
    assert json.loads(log.read_text().splitlines()[-1])["status"] == status
    assert server.worker()["requests"]["answered"] == (status == 200)


def test_an_env_file_is_read_again_at_a_reload_and_env_wins(serving, mirror, tmp_path):
    (tmp_path / "a.env").write_text("GREETING=first\n")
    (tmp_path / "b.env").write_text("export GREETING='second one'\n")
    server = serving({"app": mirror(env_file=["a.env", "b.env"])})
    assert server.get()["greeting"] == "second one"
    (tmp_path / "b.env").write_text("")
    server.cli("reload")
    assert server.get()["greeting"] == "first"
    write_config(tmp_path / "stoker.toml", {"app": mirror(env={"GREETING": "own"}, env_file="a.env")})
    server.cli("reload")
    assert server.get()["greeting"] == "own"
