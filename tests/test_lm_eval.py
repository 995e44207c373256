"""lm-evaluation-harness on SmolLM2, against the harness's own transformers back end."""

import json
import subprocess
import sys

import pytest

import real_layers
from perplexity import TEXT

lm_eval = pytest.importorskip("lm_eval")
pytestmark = pytest.mark.slow

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Italy": "Rome",
}
QUESTION = {
    "description": "Answer each question about a country with the name of one city. " * 5,
    "doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:",
}
TASKS = {
    "choice": {
        **QUESTION,
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "answer": {
        **QUESTION,
        "output_type": "generate_until",
        "doc_to_target": "city",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False},
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "passage",
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    real_layers.load_checkpoint()
    folder, text, cities = (
        tmp_path_factory.mktemp("tasks"),
        TEXT.read_text("utf-8"),
        list(CAPITALS.values()),
    )
    rows = (
        {
            "country": country,
            "city": city,
            "choices": [*cities, "The"],
            "label": i,
            "passage": text[900 * i :][: 40 + 220 * i],
        }
        for i, (country, city) in enumerate(CAPITALS.items())
    )
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = {
        "data_files": {"test": str(folder / "rows.jsonl")},
        "cache_dir": str(folder / "cache"),
    }
    for name, task in TASKS.items():
        config = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": source,
            "test_split": "test",
        }
        (folder / f"{name}.yaml").write_text(json.dumps({**config, **task}))
    return folder


def responses(model, tasks, names, **options):
    from lm_eval.tasks import TaskManager

    import opforge.lm_eval  # noqa: F401

    results = lm_eval.simple_evaluate(
        model,
        {"pretrained": real_layers.CHECKPOINT, "dtype": "float32", "max_length": 128},
        tasks=names,
        task_manager=TaskManager(include_path=str(tasks), include_defaults=False),
        device="cpu",
        batch_size=6,
        bootstrap_iters=0,
        **options,
    )
    return {
        name: [x for sample in results["samples"][name] for [x] in sample["resps"]]
        for name in names
    }


def assert_same_scores(ours, theirs):
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-3)
    assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]


def test_all_three_kinds_of_request(tasks):
    """Some passages are longer than max_length."""
    ours, theirs = (responses(model, tasks, list(TASKS)) for model in ("opforge", "hf"))
    assert_same_scores(ours["choice"], theirs["choice"])
    assert {is_greedy for _, is_greedy in ours["choice"]} == {True, False}
    assert ours["answer"] == theirs["answer"] and "Paris" in ours["answer"][0]
    assert ours["rolling"] == pytest.approx(theirs["rolling"], rel=1e-4)


def test_few_shots_in_a_chat_template(tasks):
    """They are longer than max_length."""
    options = {"num_fewshot": 2, "apply_chat_template": True, "limit": 2}
    assert_same_scores(
        *(responses(model, tasks, ["choice"], **options)["choice"] for model in ("opforge", "hf"))
    )


def test_the_command(tasks):
    arguments = (
        f"--model opforge --model_args pretrained={real_layers.CHECKPOINT} --device cpu --tasks"
    )
    command = [sys.executable, "-m", "opforge.lm_eval", *arguments.split(), tasks / "choice.yaml"]
    assert "|choice|" in subprocess.check_output(command, text=True)
