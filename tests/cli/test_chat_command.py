"""`jsparse chat`, `sample --system` and streamed answers, on a tiny random model that reads bytes."""

import io

import numpy as np
import pytest

import jsparse
from jsparse import GPTConfig
from jsparse.cli.main import main
from jsparse.data.tokenizers.kinds import ByteTokenizer
from jsparse.inference import language_model
from jsparse.io.hub_export import write_hub_folder
from jsparse.io.parameters import stored_shapes
from jsparse.printable import printable

TEMPLATE = "{% for m in messages %}{{ m.role[0] + ':' + m.content + ';' }}{% endfor %}a:"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config, rng = GPTConfig(257, 64, 1, 2, 8, weight_tying=True), np.random.default_rng(0)
    tensors = {name: rng.normal(0, 0.5, shape).astype("float32") for name, shape in stored_shapes(config).items()}
    files, folder = ByteTokenizer().with_template(TEMPLATE).hub_files(), tmp_path_factory.mktemp("chat") / "model"
    write_hub_folder(folder, tensors, config, files, begin_id=None, stop_ids=[256])
    return folder


@pytest.fixture
def scripted(monkeypatch):
    """The model answers "né" byte by byte, and the prompts that it was given are listed."""
    prompts = []

    def write(model, tokenizer, given, settings, stop_ids, on_token):
        prompts.append(tokenizer.decode(given[0]))
        for end in range(1, 4) if on_token else ():
            on_token([list("né".encode()[:end])])
            if "stop" in prompts[-1][-8:]:
                raise KeyboardInterrupt
        return [list("né".encode())]

    monkeypatch.setattr(language_model, "write", write)
    return prompts


def talk(monkeypatch, text, *words, terminal=False):
    monkeypatch.setattr("sys.stdin", stdin := io.StringIO(text))
    stdin.isatty = lambda: terminal
    main(["chat", *map(str, words)])


def test_the_history_is_kept_and_its_oldest_turns_give_way(folder, scripted, monkeypatch, capsys):
    talk(monkeypatch, f"one\n \ntwo\n{'x' * 25}\n", folder, "--system", "Hi")
    assert scripted == ["s:Hi;u:one;a:", "s:Hi;u:one;a:né;u:two;a:", f"s:Hi;u:two;a:né;u:{'x' * 25};a:"]
    shown = capsys.readouterr()
    assert (shown.out, shown.err.count("oldest turns")) == ("né\n" * 3, 1)


def test_ctrl_c_cuts_an_answer_short_and_the_chat_goes_on(folder, scripted, monkeypatch):
    talk(monkeypatch, "stop\nmore\n", folder, terminal=True)
    assert scripted[-1] == "u:stop;a:n;u:more;a:"


def test_sample_takes_a_system_message_only_for_a_chat(folder, scripted, capsys):
    main(["sample", str(folder), "--chat", "--system", "Hi", "--prompt", "one"])
    assert scripted == ["s:Hi;u:one;a:"]
    with pytest.raises(SystemExit):
        main(["sample", str(folder), "--system", "Hi"])
    assert "--system has no effect without --chat" in capsys.readouterr().err


def test_a_streamed_answer_is_the_whole_one_in_pieces(folder, monkeypatch, capsys):
    model, turn, pieces = jsparse.load(folder), [{"role": "user", "content": "one"}], []
    whole = model.chat(turn, max_new_tokens=40)
    assert model.chat(turn, max_new_tokens=40, stream=pieces.append) == "".join(pieces) == whole
    assert len(pieces) > 5
    talk(monkeypatch, "one\n", folder, "--max_new_tokens", 40)
    assert capsys.readouterr().out == printable(whole) + "\n"
    with pytest.raises(ValueError, match="goes with one conversation"):
        model.chat([turn], stream=print)
