"""`jsparse eval --generate`: the questions that it asks, its scores, and its file of predictions."""

import itertools
import json
import re
import shlex
from pathlib import Path

import pyarrow.parquet
import pytest

from jsparse import load
from jsparse.cli.main import main
from jsparse.config.data import SourceConfig
from jsparse.data.tokenizers.loading import load_tokenizer
from jsparse.inference.evaluation import Evaluation
from jsparse.inference.questions import read_questions
from jsparse.inference.scoring import is_same_number, pick_answer
from tests.store.samples import BEGIN, END, ON_ONE_CPU, TEMPLATE, write_base

CHATS = Path(__file__).parents[1] / "data" / "chats"
HASHES = r"#### (\S+)"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("scored") / "model", template=TEMPLATE)


@pytest.fixture(autouse=True)
def _no_compile_cache(monkeypatch):
    monkeypatch.setattr("jsparse.cli.compile_cache.keep_compiled_steps", lambda: None)


@pytest.fixture
def says(monkeypatch):
    """`says(*texts)` makes the model write these, each followed by the end of a turn, and returns the prompts' list."""
    monkeypatch.setattr("jsparse.inference.language_model.evaluate", lambda *_, **__: Evaluation(1.0, 2.72, 0.5))

    def says(*texts):
        def generate(model, prompts, sampler, seeds, max_new_tokens, stop_ids, **_):
            asked.extend(prompts)
            answers = ([*text.encode(), END, *b"more"][:max_new_tokens] for text in texts)
            return [list(itertools.takewhile(lambda id_: id_ not in stop_ids, ids)) for ids in answers]

        asked = []
        monkeypatch.setattr("jsparse.inference.batching.generate", generate)
        return asked

    return says


def saved(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def pairs(*completions):
    return [{"prompt": f"q{number}:", "completion": f" {text}"} for number, text in enumerate(completions)]


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": role, "content": content} for content, role in zip(contents, roles, strict=False)]}


def test_the_exact_match_is_the_share_of_records_whose_reference_the_model_writes_greedily(finished, tmp_path):
    lm, prompts = load(finished.path), ["9 green b", "on a w", "hanging o", "7 gr"]
    written = lm.generate(prompts, temperature=0, max_new_tokens=3)
    references = [*written[:3], written[3] + "?"]
    records = [{"prompt": prompt, "completion": text} for prompt, text in zip(prompts, references, strict=True)]
    result = lm.evaluate(records, generate=True, max_new_tokens=3, predictions=tmp_path / "p.jsonl", data_parallel=1)
    assert (result.exact_match, result.answers) == (0.75, 4)
    rows = list(map(json.loads, (tmp_path / "p.jsonl").read_text().splitlines()))
    assert [(row["prompt"], row["prediction"], row["score"]) for row in rows] == [
        *zip(prompts, written, [1, 1, 1, 0], strict=True)
    ]


def test_one_command_gives_the_accuracy_on_worked_problems(model, says, tmp_path, capsys):
    data = saved(tmp_path / "test.jsonl", pairs("so\n#### 1,600", "so\n#### 18", "so\n#### 7", "#### 5", "so\n#### -3"))
    asked = says("#### 1600", "#### 9 no\n#### 18", "7", "#### 5\nQ: #### 6" + "!" * 30, "#### 3")
    words = ["eval", str(model), "--data", str(data), "--generate", "--answer_pattern", HASHES, *ON_ONE_CPU]
    main([*words, "--max_new_tokens", "30"])
    printed = capsys.readouterr()
    assert printed.out.endswith("exact match 60.0% (3 of 5)\n")
    assert "cut off at --max_new_tokens 30: 1 of 5" in printed.err
    assert "--answer_pattern finds nothing: 1 of 5" in printed.err
    assert asked[1] == [BEGIN, *b"q1:"]
    main([*words, "--max_new_tokens", "30", "--json"])
    assert json.loads(capsys.readouterr().out)["exact_match"] == 0.6


def test_a_chat_is_asked_for_its_last_answer_as_sampling_would_ask(model, says):
    lm, asked = load(model), says("b\n", "1000")
    result = lm.evaluate([chat("1?", "a", "2?", "b"), chat("3?", "1,000")], generate=True)
    assert asked == [[*b"u:1?", END, *b"a:a", END, *b"u:2?", END, *b"a:"], [*b"u:3?", END, *b"a:"]]
    assert result.exact_match == 0.5


def test_a_chat_that_trains_as_several_records_is_one_question(tmp_path):
    tokenizer = load_tokenizer(CHATS / "byte_level").with_template((CHATS / "thinking.jinja").read_text())
    record = chat("one?", "<think>hm</think>a", "two?", "<think>so</think>b")
    config = SourceConfig((str(saved(tmp_path / "chats.jsonl", [record])),))
    (question,) = read_questions(config, tokenizer, with_records=True)
    assert question.prompt == tokenizer.encode_chat(record["messages"][:-1]).tolist()
    assert (pick_answer(tokenizer.decode(question.reference), None), question.record) == ("b", record)


@pytest.mark.parametrize(
    ("objective", "records"),
    [
        ("dpo", [{"prompt": "q:", "chosen": " good", "rejected": " a bad one"}]),
        ("kto", [pair | {"label": pair["completion"] == " good"} for pair in pairs("bad", "good")]),
    ],
)
def test_only_a_preferred_answer_is_a_reference(tmp_path, objective, records):
    config = SourceConfig((str(saved(tmp_path / "preferences.jsonl", records)),), objective=objective)
    (question,) = read_questions(config, load_tokenizer("bytes"), with_records=True)
    assert (bytes(question.reference), question.record) == (b" good", records[-1])


@pytest.mark.parametrize("form", ["memory", "parquet"])
def test_a_metric_gets_each_prediction_with_its_own_record_though_others_are_skipped(model, says, tmp_path, form):
    records = [pair | {"points": n, "kto_tag": n != 1} for n, pair in enumerate(pairs("a", "b", "", "d", "e"))]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "test.parquet")
    says(" a", " x", " e")
    seen = []

    def metric(prediction, record):
        seen.append(record)
        return record["points"] * (prediction == record["completion"])

    data = records if form == "memory" else tmp_path / "test.parquet"
    assert load(model).evaluate(data, generate=True, metric=metric).exact_match == 4 / 3
    assert seen == [records[0], records[3], records[4]]


@pytest.mark.parametrize(
    ("text", "pattern", "answer"),
    [
        (" 2 and 3 make 5.\n", r"\d+", "5"),
        ("5 apples", r"\d*", "5"),
        ("so (B)", r"is (\w)|\((\w)\)", "B"),
        ("<think>is it 4?</think>no idea", r"\d", None),
        ("<think>hm</think>\n\nyes\n", None, "yes"),
        ("[THINK]hm[/THINK]yes", None, "yes"),
        ("<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>yes", None, "yes"),
        ("<|channel>thought\nhm\n<channel|>yes", None, "yes"),
    ],
)
def test_the_answer_is_the_last_match_that_holds_something_after_the_reasoning(text, pattern, answer):
    assert pick_answer(text, pattern and re.compile(pattern)) == answer


def test_numbers_are_compared_by_value_and_lists_and_codes_as_text():
    same = [("1,450,000", "1450000"), ("18.", "18"), ("2.50", "2.5"), ("-1,000.0", "-1000")]
    other = [("1,6", "16"), ("007", "7"), ("-3", "3"), ("1.600", "1600"), ("", ""), ("1" * 30, "1" * 29 + "2")]
    assert [pair for pair in same + other if is_same_number(*pair)] == same


def test_a_reference_of_one_word_is_the_bare_answer(model, says):
    says("The answer is 4", "4")
    assert load(model).evaluate(pairs("4", "4"), generate=True, answer_pattern=r"is (\d)").exact_match == 0.5


def test_predictions_keep_any_text_on_one_line_each_and_replace_earlier_ones(model, says, tmp_path):
    text, out = '=1+1 "é" \x1b[2J\x9b\u2028\r\n<b>', tmp_path / "new" / "out.jsonl"
    for written in ("first", text):
        says(written)
        load(model).evaluate(pairs(text), generate=True, predictions=out)
    (line,) = out.read_text().splitlines()
    assert line.isprintable() and "é" in line
    assert (json.loads(line)["prediction"], json.loads(line)["score"]) == (text, 1)


def test_bad_input_is_refused_before_the_model_runs_and_no_file_changes(model, refusal, tmp_path, monkeypatch):
    monkeypatch.setattr("jsparse.inference.evaluation.measure", None)
    (tmp_path / "data").mkdir()
    data, train = (saved(tmp_path / name, pairs("so\n#### 1")) for name in ("data/test.jsonl", "train.jsonl"))
    (tmp_path / "link.jsonl").symlink_to(data)
    (tmp_path / "story.txt").write_text("Once upon a time")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for flags, message in [
        (["--answer_pattern", "(a"], "--answer_pattern is not a regular expression (missing )"),
        (["--answer_pattern", "a{99999999999}"], "is not a regular expression"),
        (["--answer_pattern", ""], "give a regular expression"),
        (["--answer_pattern", r"=== (\d)", "--predictions", tmp_path / "p.jsonl"], "nothing in reference answer 1"),
        (["--max_new_tokens", 0], "--max_new_tokens must be"),
        (["--tensor_parallel", 2], "--generate needs the whole model"),
        (["--predictions", data], "is among the data"),
        (["--predictions", tmp_path / "link.jsonl"], "is among the data"),
        (["--predictions", tmp_path / "data" / "new.jsonl"], "is among the data"),
        (["--predictions", train], "holds something else"),
        (["--predictions", tmp_path / "p.csv"], "ends in .jsonl"),
    ]:
        assert message in refusal("eval", model, "--data", data.parent, "--generate", *flags)
    globbed = "--data", tmp_path / "t*.jsonl", "--predictions", tmp_path / "tried.jsonl"
    assert "is among the data" in refusal("eval", model, "--generate", *globbed)
    assert "has no answers" in refusal("eval", model, "--data", tmp_path / "story.txt", "--generate")
    assert "no effect without --generate" in refusal("eval", model, "--data", data, "--answer_pattern", "a")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("score", [None, "1", float("nan"), [1]])
def test_a_metric_must_return_a_number(model, says, score):
    says("a")
    with pytest.raises(ValueError, match=r"`metric` returned .* for record 1"):
        load(model).evaluate(pairs("a"), generate=True, metric=lambda *_: score)


def test_the_manuals_command_scores_gsm8k_as_it_is_published(model, says, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "scores.md").read_text().replace("\\\n", "")
    words = shlex.split(re.search("^jsparse eval run (.*)", page, re.MULTILINE)[1])
    records = [{"question": f"{n}?", "answer": f"So <<8*200=1600>>1600.\n#### {n}"} for n in ("1,600", "7")]
    saved(tmp_path / "test.jsonl", records)
    monkeypatch.chdir(tmp_path)
    says("#### 1600", "#### 1600")
    main(["eval", str(model), *words, *ON_ONE_CPU])
    assert "exact match 50.0% (1 of 2)" in capsys.readouterr().out
