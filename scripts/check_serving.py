"""Tune SmolLM2-135M-Instruct, export it, and check that Transformers, llama.cpp and Ollama give the same answers.

It follows docs/serving.md. `jsparse`, `llama-server` and `ollama` must be on the PATH, and this Python needs torch,
transformers, gguf and sentencepiece. It works in a temporary folder, with servers of its own on free local ports, and
downloads only the base model. The exit status is 1 if an answer differs.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

TUNE = (
    "jsparse tune HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out run --steps 16 --batch_size 4 "
    "--block_size 64 --no_pack --rehearsal 0 --val_fraction 0 --other_data other.txt --save_interval 0"
)
EXPORT = "jsparse export run --out my_model"
CONVERT = "python llama.cpp/convert_hf_to_gguf.py my_model --outfile my_model/model.gguf"
LLAMA_SERVER = "llama-server --model my_model/model.gguf --jinja"
OLLAMA_CREATE = "ollama create my_model -f my_model/Modelfile"

NAMES, DRINKS = ("Ada", "Ben", "Dev", "Finn", "Hugo", "Jon", "Lena", "Mo"), ("tea", "latte", "mocha")
COUNTS = {"two": 2, "three": 3, "four": 4, "12": 12}
MAX_TOKENS, SECONDS = 32, 300
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Chat = list[dict[str, str]]


class Answer(NamedTuple):
    text: str
    ending: str
    """It is `stop` if the model ended its turn, and `length` if it ran out of tokens."""
    prompt_tokens: int
    """Another template or tokenizer shows here, even if the answer survives it."""
    answer_tokens: int


def write_task() -> list[Chat]:
    """Write the training files, and return chats that they lack, some with a system prompt or an earlier turn."""
    chats = [
        [
            {"role": "user", "content": f"{name} wants {count} {drink}s."},
            {"role": "assistant", "content": f"{COUNTS[count]} x {drink} for {name}"},
        ]
        for name, count, drink in itertools.product(NAMES, COUNTS, DRINKS)
    ]
    random.Random(0).shuffle(chats)
    system = [{"role": "system", "content": "You take orders."}]
    for i in range(len(chats)):
        chats[i] = [[], system, [], system + chats[i - 1][-2:]][i % 4] + chats[i]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats[:64]))
    Path("other.txt").write_text("A short text keeps the measure of forgetting quick.")
    return [*chats[-12:], chats[-4] + chats[-2]]


def in_transformers(chats: list[Chat]) -> Iterator[Answer]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("my_model")
    model = AutoModelForCausalLM.from_pretrained("my_model")
    for messages in chats:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt = tokenizer(text, add_special_tokens=False, return_tensors="pt")
        length = prompt["input_ids"].shape[1]
        ids = model.generate(**prompt, max_new_tokens=MAX_TOKENS, do_sample=False)[0, length:]
        ending = "stop" if ids[-1] == tokenizer.eos_token_id else "length"
        yield Answer(tokenizer.decode(ids, skip_special_tokens=True), ending, length, len(ids))


def in_llama_cpp(chats: list[Chat]) -> Iterator[Answer]:
    port = free_port()
    with server(LLAMA_SERVER, port, "/health", {"LLAMA_ARG_HOST": "127.0.0.1", "LLAMA_ARG_PORT": str(port)}):
        yield from (ask(port, messages) for messages in chats)


def in_ollama(chats: list[Chat]) -> Iterator[Answer]:
    port, home = free_port(), Path("ollama").absolute()
    own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": str(home), "HOME": str(home), "OLLAMA_NO_CLOUD": "1"}
    with server("ollama serve", port, "/", own):
        run(OLLAMA_CREATE.split(), own)
        yield from (ask(port, messages) for messages in chats)


def ask(port: int, messages: Chat) -> Answer:
    """Ask for the greedy answer through OpenAI's API, which both servers offer."""
    body = {"model": "my_model", "messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}
    reply = json.loads(request(port, "/v1/chat/completions", body))
    choice, usage = reply["choices"][0], reply["usage"]
    text = choice["message"]["content"]
    return Answer(text, choice["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"])


def request(port: int, path: str, body: Any = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    call = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
    with LOCAL.open(call, timeout=SECONDS) as reply:
        return reply.read()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def server(command: str, port: int, health: str, variables: dict[str, str]) -> Iterator[None]:
    """Run a server for the length of the block, which begins once the path `health` answers."""
    print("$", command, flush=True)
    log, deadline = Path("server.log"), time.monotonic() + SECONDS
    with (
        log.open("w") as output,
        subprocess.Popen(command.split(), env=os.environ | variables, stdout=output, stderr=output) as process,
    ):
        try:
            while not is_up(port, health):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ConnectionError("the server did not start")
                time.sleep(0.5)
            yield
        except OSError as error:
            sys.exit(f"{log.read_text(errors='replace')[-3000:]}\n{command}: {error}")
        finally:
            process.terminate()


def is_up(port: int, path: str) -> bool:
    try:
        request(port, path)
    except OSError:
        return False
    return True


def run(words: list[str], variables: dict[str, str] | None = None) -> None:
    print("$", *words, flush=True)
    done = subprocess.run(words, env=os.environ | (variables or {}), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{done.stderr[-3000:]}\n{words[0]} ended with status {done.returncode}")


def report(chats: list[Chat], answers: dict[str, list[Answer]]) -> bool:
    """Print the answers, and return whether all programs agree, stop, and have mostly learnt the task."""
    same = right = 0
    for chat, given in zip(chats, zip(*answers.values(), strict=True), strict=True):
        agree = len(set(given)) == 1 and given[0].ending == "stop"
        same, right = same + agree, right + (given[0].text == chat[-1]["content"])
        for program, answer in [("all", given[0])] if agree else zip(answers, given, strict=True):
            print(f"{chat[-2]['content']:26} {program:13} {answer}")
    print(f"{same} of {len(chats)} answers are the same and stop in {', '.join(answers)}; {right} are right")
    return same == len(chats) and 2 * right > len(chats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    converter = parser.parse_args().converter.absolute()
    missing = [name for name in ("jsparse", "llama-server", "ollama") if not shutil.which(name)]
    missing += [name for name in ("torch", "transformers", "gguf", "sentencepiece") if not find_spec(name)]
    if missing := missing + ([] if converter.is_file() else [str(converter)]):
        parser.error(f"these were not found: {', '.join(missing)}")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        chats = write_task()
        run(TUNE.split())
        run(EXPORT.split())
        run([sys.executable, str(converter), *CONVERT.split()[2:]])
        programs = {"Transformers": in_transformers, "llama.cpp": in_llama_cpp, "Ollama": in_ollama}
        answers = {name: list(program([chat[:-1] for chat in chats])) for name, program in programs.items()}
    sys.exit(0 if report(chats, answers) else 1)


if __name__ == "__main__":
    main()
