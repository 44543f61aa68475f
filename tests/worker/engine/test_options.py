"""`--quantize`, `--quantize-kv` and `--decode-sms`, through the supervisor."""

import pytest
from support.models import seeded_model, stoker_model

PROMPT = "The fire is banked for the night. " * 20


def serve(start, device, *flags):
    model = seeded_model("tiny-llama" if device == "cpu" else "smollm2-135m")
    flags = ("--device", device, "--kv-cache", "256MiB", "--recovery", "snapshot", *flags)
    server = start("serve", model, "--port", 0, "--name", "chat", *flags)
    server.wait()
    return server, stoker_model(model)


def answer(server, salt):
    """With its log-probabilities, which show any change in the bits. The salt keeps the prefix cache out."""
    choice = server.complete(PROMPT, max_tokens=8, ignore_eos=True, logprobs=1, cache_salt=salt)["choices"][0]
    return choice["text"], choice["logprobs"]["token_logprobs"]


def check_recovery(server):
    before = answer(server, "before")
    assert server.kill_worker()["route"] == "snapshot"
    assert answer(server, "after") == before


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_fp8_has_smaller_weights_and_survives_a_snapshot(start, device):
    server, model = serve(start, device, "--quantize", "fp8")
    [weights] = [region["bytes"] for region in server.worker()["regions"] if region["name"] == "weights"]
    assert model["weights_bytes_fp8"] <= weights < model["weights_bytes"]
    check_recovery(server)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_an_fp8_cache_holds_twice_the_tokens_and_survives_a_snapshot(start, device):
    server, model = serve(start, device, "--quantize-kv", "fp8")
    assert server.worker()["kv"]["pages"] == (2 * 256 << 20) // model["page_bytes"]
    check_recovery(server)


def test_the_cpu_ignores_decode_sms_and_says_so(start):
    server, _ = serve(start, "cpu", "--decode-sms", 32)
    assert server.text()
    assert "decode_sms has no effect on the CPU" in server.cli("logs", "chat").stdout


@pytest.mark.gpu
def test_green_contexts_survive_a_snapshot(start):
    server, _ = serve(start, "cuda:0", "--decode-sms", 32)
    check_recovery(server)
    assert "decoding on 32 SMs" in server.cli("logs", "chat").stdout
