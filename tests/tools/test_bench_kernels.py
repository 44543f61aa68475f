import importlib.util
import json
import os
import subprocess

import pytest
from support.paths import LIBEXEC

BENCH = LIBEXEC / "stoker-bench-kernels"

pytestmark = pytest.mark.skipif(not BENCH.exists(), reason="built without CUDA")


def bench(*arguments, **env):
    return subprocess.run([BENCH, *arguments], capture_output=True, text=True, env=os.environ | env)


def test_without_a_gpu_one_line_says_so():
    result = bench(CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert "without an NVIDIA GPU" in line


def test_an_unknown_kind_is_bad_usage():
    result = bench("prefil")
    assert result.returncode == 2
    assert "prefill,chunk,decode,gemm" in result.stderr


@pytest.fixture(scope="module")
def peers():
    spec = importlib.util.spec_from_file_location("peers", LIBEXEC / "peers.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.slow
def test_the_compiled_peer_is_one_graph_and_decodes_as_the_plain_model_does(peers):
    import torch

    shape = {"vocab": 200, "hidden": 32, "intermediate": 48, "layers": 1, "heads": 4, "kv_heads": 2, "head_dim": 8}
    shape |= {"tied": 0, "context": 40}
    torch.manual_seed(0)
    with torch.no_grad(), torch.compiler.set_stance(force_backend="eager"):  # traced, but Inductor takes a minute
        llama = peers.CompiledLlama(shape, 8, "cpu", torch.float32)
        tokens = [llama.token.clone()]
        with torch._dynamo.config.patch(error_on_recompile=True):
            for _ in range(8):
                llama.step()
                tokens.append(llama.token.clone())
        plain = llama.model(torch.cat([llama.prompt, *tokens[:-1]], 1), use_cache=False).logits.argmax(-1)
        assert torch.equal(plain[:, -9:], torch.cat(tokens, 1))
        assert peers.time_step(shape, 1, 2, "cpu")["median_us"] > 0


@pytest.mark.slow
def test_peers_that_are_late_are_named_and_left_out(peers, capsys):
    case = {"kind": "gemm", "name": "odd", "shape": {"rows": 1, "columns": 8, "inner": 8}, "copies": 1}
    assert peers.measure({"results": [case], "runs": 1}, 0) == [{}]
    assert "left out matmul on gemm (odd)" in capsys.readouterr().err


@pytest.mark.gpu
def test_our_figures_survive_peers_that_fail():
    result = bench("decode", "--json", "--peers", "--python", "false")
    assert result.returncode == 1
    assert "cannot measure the peers: false exited with code 1" in result.stderr
    cases = json.loads(result.stdout)["results"]
    assert {case["kind"] for case in cases} == {"decode"}
    assert all(0 < case["error"] < 0.008 and case["timing"]["median_us"] > 0 for case in cases)
