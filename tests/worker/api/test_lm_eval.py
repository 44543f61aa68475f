"""lm-eval scores SmolLM2 alike through the API and through transformers, wherever `lm_eval` is on the PATH."""

import json
import os
import random
import shutil
import subprocess

import pytest
from support.server import write_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not shutil.which("lm_eval"), reason="no lm-eval"),
]

QUESTIONS = 60
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[label]}}",
        "generation_kwargs": {"until": [",", "\n"], "max_gen_toks": 6, "do_sample": False, "temperature": 0},
    },
}


def question(seed):
    """The next number in a row. SmolLM2 gets only some of these right."""
    draw = random.Random(seed)
    first, step = draw.randrange(1, 40), draw.randrange(1, 8)
    *row, answer = range(first, first + 5 * step, step)
    choices = draw.sample([answer, answer - 1, answer + 1, answer + 2], 4)
    return {
        "row": "".join(f" {each}," for each in row),
        "choices": list(map(str, choices)),
        "label": choices.index(answer),
    }


def write_tasks(folder):
    questions = folder / "questions.jsonl"
    questions.write_text("".join(json.dumps(question(seed)) + "\n" for seed in range(QUESTIONS)))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(questions)}}, "test_split": "test"}
    for name, keys in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "Count:{{row}}"} | shared | keys))


def evaluate(folder, model, arguments):
    """Gives each task's samples, in order."""
    command = ["lm_eval", "--model", model, "--model_args", arguments, "--device", "cpu", "--log_samples"]
    command += ["--include_path", folder, "--tasks", ",".join(TASKS), "--output_path", folder / model]
    subprocess.run(command, env=os.environ | {"HF_HOME": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}, check=True)
    files = {name: next((folder / model).glob(f"*/samples_{name}_*.jsonl")) for name in TASKS}
    return {name: list(map(json.loads, file.read_text().splitlines())) for name, file in files.items()}


def test_the_scores_are_those_of_transformers(start, tmp_path, smollm):
    write_tasks(tmp_path)
    server = start("run", "-c", write_config(tmp_path / "stoker.toml", {"m": {"model": smollm, "device": "cpu"}}))
    server.wait()
    ours = evaluate(tmp_path, "local-completions", f"model=m,base_url={server.url}/v1/completions,tokenizer={smollm}")
    theirs = evaluate(tmp_path, "hf", f"pretrained={smollm},dtype=float32")

    def likelihoods(samples):
        return [float(choice[0]) for sample in samples["choose"] for choice in sample["filtered_resps"]]

    assert likelihoods(ours) == pytest.approx(likelihoods(theirs), abs=0.25)
    for task, metric in [("choose", "acc"), ("write", "exact_match")]:
        right, expected = (sum(sample[metric] for sample in samples[task]) for samples in (ours, theirs))
        assert 0 < expected < QUESTIONS
        assert right == pytest.approx(expected, abs=1)  # two answers may be within rounding of each other
