"""/metrics, read by Prometheus's own parser."""

import itertools

import pytest
from support.models import seeded_model
from support.server import wait_for

parser = pytest.importorskip("prometheus_client.parser")


class Scrape:
    def __init__(self, server, path="/metrics"):
        response = server.http.get(path)
        assert response.status_code == 200
        assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
        families = list(parser.text_string_to_metric_families(response.text))
        assert len({family.name for family in families}) == len(families), "a metric's samples must stand together"
        assert all(family.documentation and family.type != "unknown" for family in families)
        self.samples = [sample for family in families for sample in family.samples]
        assert len({(each.name, *sorted(each.labels.items())) for each in self.samples}) == len(self.samples)

    def all(self, name, **labels):
        return [each.value for each in self.samples if each.name == name and labels.items() <= each.labels.items()]

    def one(self, name, **labels):
        (value,) = self.all(name, **labels)
        return value


def test_metrics_follow_requests_and_recoveries(engine, tmp_path):
    model = tmp_path / 'a "model"\\n\nfolder'
    model.symlink_to(seeded_model())
    server = engine(model=model, recovery=["standby"], settings={"api_key": "secret"})
    assert server.http.get("/metrics").status_code == server.http.get("/stoker/metrics").status_code == 401
    server.http.headers["Authorization"] = "Bearer secret"
    server.wait(standby=1)

    usages = [server.complete([5] * 100, max_tokens=4, ignore_eos=True)["usage"] for _ in range(2)]
    recovery = server.kill_worker()
    server.wait(standby=1)
    wait_for(lambda: server.events("death"), "the record of the death")
    scrape = Scrape(server)

    assert scrape.one("stoker_worker_state", state="ready") == sum(scrape.all("stoker_worker_state")) == 1
    assert scrape.all("stoker_instances", state="ready") == [1, 1]
    assert scrape.one("stoker_deaths_total", worker="chat") == 1
    assert scrape.one("stoker_recoveries_total", route="standby") == sum(scrape.all("stoker_recoveries_total")) == 1
    assert sum(scrape.all("stoker_recovery_phase_seconds_total")) == pytest.approx(recovery["ms"] / 1000, abs=1e-4)
    assert scrape.one("stoker_snapshot_present") == 0
    for region in server.worker()["regions"]:
        assert scrape.one("stoker_region_bytes", region=region["name"], device="cpu") == region["bytes"]

    assert scrape.one("vllm:prompt_tokens_total", model_name=str(model)) == 200
    assert scrape.one("vllm:generation_tokens_total") == 8
    assert scrape.one("vllm:prefix_cache_hits_total") == usages[1]["prompt_tokens_details"]["cached_tokens"] > 0
    assert scrape.one("vllm:num_requests_running") == scrape.one("vllm:kv_cache_usage_perc") == 0
    for name, count in [("vllm:time_to_first_token_seconds", 2), ("vllm:inter_token_latency_seconds", 6)]:
        assert scrape.one(f"{name}_count") == scrape.one(f"{name}_bucket", le="+Inf") == count
        assert all(less <= more for less, more in itertools.pairwise(scrape.all(f"{name}_bucket")))

    server.cli("stop", "chat")
    stopped = Scrape(server)
    assert stopped.one("stoker_worker_state", state="stopped") == 1
    assert not stopped.all("stoker_region_bytes")


def test_a_lone_program_keeps_its_own_metrics(program):
    server = program(recovery=["cold"])
    assert server.http.get("/metrics").json()["calls"] == ["/metrics"]
    scrape = Scrape(server, "/stoker/metrics")
    assert scrape.one("stoker_instances", role="active", state="ready") == 1
    assert not [each for each in scrape.samples if each.name.startswith("vllm:")]


def test_a_programs_requests_and_the_store_are_measured(program):
    server = program(public_paths=["/v1"])
    assert [server.http.get(path).status_code for path in ["/v1/a", "/v1/b", "/other"]] == [200, 200, 404]
    scrape = Scrape(server, "/stoker/metrics")
    assert [scrape.one("stoker_http_requests_total", worker="app", status=each) for each in ["200", "404"]] == [2, 1]
    first_bytes, wholes = (
        scrape.one(f"stoker_http_{kind}_seconds_sum", worker="app") for kind in ["first_byte", "request"]
    )
    assert 0 < first_bytes <= wholes
    assert scrape.one("stoker_http_request_seconds_count", worker="app") == 3
    assert scrape.one("stoker_store_bytes") == sum(each["bytes"] for each in server.snapshots()) > 0
