"""The process in which chat templates run, under one cap on time and memory.

A template is a stranger's program. Jinja's sandbox keeps it away from files and from Python, but lets it loop, or
compute `9 ** (9 ** 9)` in one call that nothing can interrupt. A library may not limit its caller's process, so a
worker runs the `ChatWriter`, and the operating system stops it at the cap. Requests and replies are lines of JSON.
"""

import atexit
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from jsparse.data.chat.template import ChatTemplate, Span
from jsparse.data.chat.writing import ChatWriter
from jsparse.data.records.instructions import Conversation
from jsparse.data.report import Ambiguous

MAX_SECONDS = 5
"""The processor time of one rendering."""
MAX_MIB = 1024
"""The memory of the worker."""
MAX_TEXT, MAX_GROWTH = 2**20, 16
"""A rendering may have `MAX_TEXT` characters, and `MAX_GROWTH` more for each character of the chat."""

_HAS_CAPS = os.name == "posix"  # Windows has neither the timer nor the limit on memory.


class PastLimit(ValueError):
    """The template is at fault and not one record, so this error is never skipped."""


class CappedWriter:
    """A `ChatWriter` that lives in the worker. Any thread may use it."""

    def __init__(
        self, source: str, variables: Mapping[str, str], special_pattern: str, name: str = "the chat template"
    ) -> None:
        self._definition = json.dumps([source, dict(variables), name, datetime.now().isoformat(), special_pattern])

    def call(self, method: Literal["compile", "write", "prompt", "markers", "endings"], *arguments: object) -> Any:
        """Return the result of a method of the `ChatWriter`, as JSON holds it. `compile` only builds the writer."""
        request = json.dumps([method, arguments], default=str, skipkeys=True)
        error, result = _worker(os.getpid()).ask(self._definition, request)
        if error:
            raise (Ambiguous if error == Ambiguous.__name__ else ValueError)(result)
        return result


class _Worker:
    """The caller's side of the process, which starts on first use and again after it was stopped."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._last_definition = ""

    def ask(self, definition: str, request: str) -> tuple[str | None, Any]:
        """Return the name of an error and its message, or `None` and the result."""
        with self._lock:
            try:
                return self._exchange(definition, request)
            except BaseException:  # After Ctrl-C too, or the reply would be taken for that of the next request.
                self.stop()
                raise

    def stop(self) -> None:
        process, self._process, self._last_definition = self._process, None, ""
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _exchange(self, definition: str, request: str) -> tuple[str | None, Any]:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = _start()
        process = self._process
        assert process.stdin and process.stdout
        changed = "" if definition == self._last_definition else definition  # It can be far longer than a chat.
        self._last_definition = definition
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(f"{changed}\n{request}\n".encode())
            process.stdin.flush()
        reply = process.stdout.readline()
        if not reply.endswith(b"\n"):
            status = process.wait()
            if _HAS_CAPS and status == -signal.SIGPROF:
                raise _past_limit(f"{MAX_SECONDS} seconds")
            raise PastLimit(f"the process that runs the chat template ended with status {status}")
        error, result = json.loads(reply)
        if error == MemoryError.__name__:
            raise _past_limit(result or f"{MAX_MIB:,} MiB of memory")
        return error, result


@functools.cache
def _worker(process_id: int) -> _Worker:
    """Return the worker of this process. A forked child must not share its parent's pipes."""
    worker = _Worker()
    atexit.register(lambda: worker.stop() if os.getpid() == process_id else None)
    return worker


def _start() -> "subprocess.Popen[bytes]":
    search_path = [str(Path(folder).absolute()) for folder in (*sys.path, str(Path(__file__).parents[3]))]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(MAX_SECONDS), str(MAX_MIB)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
        start_new_session=True,  # Ctrl-C is for the caller, which may go on to save a checkpoint.
    )


def _past_limit(limit: str) -> PastLimit:
    return PastLimit(f"the chat template went past its limit of {limit}; mend it, or give another `chat_template`")


def _set_caps(mib: int) -> None:
    import resource

    with contextlib.suppress(ValueError):  # macOS refuses this limit, and so does a system that has a lower one.
        resource.setrlimit(resource.RLIMIT_AS, (mib << 20, mib << 20))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # The caller may have ignored or blocked the timer's signal.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])


def _restart_timer(seconds: float) -> None:
    if _HAS_CAPS:
        signal.setitimer(signal.ITIMER_PROF, seconds)


def _serve(seconds: float, mib: int) -> None:
    """Answer requests until the caller closes the pipe or ends."""
    if _HAS_CAPS:
        _set_caps(mib)

    class CappedTemplate(ChatTemplate):
        def render_with_blocks(self, chat: Conversation, *, as_prompt: bool = False) -> tuple[str, list[Span]]:
            _restart_timer(seconds)
            text, blocks = super().render_with_blocks(chat, as_prompt=as_prompt)
            length = len(text) + 2 * len(blocks)
            limit = MAX_TEXT if length <= MAX_TEXT else MAX_TEXT + MAX_GROWTH * len(str(chat))
            if length > limit:
                raise MemoryError(f"{limit:,} characters")
            return text, blocks

    @functools.lru_cache(4)
    def writer_of(definition: bytes) -> ChatWriter:
        source, variables, name, now, special_pattern = json.loads(definition)
        return ChatWriter(CappedTemplate(source, variables, name, datetime.fromisoformat(now)), special_pattern)

    definition = b""
    for line in sys.stdin.buffer:
        definition = line.strip() or definition
        _restart_timer(seconds)  # Jinja computes constants while it compiles.
        try:
            method, arguments = json.loads(sys.stdin.buffer.readline())
            writer = writer_of(definition)
            if method == "write":
                arguments[0] = Conversation(**arguments[0])
            reply = json.dumps([None, None if method == "compile" else getattr(writer, method)(*arguments)])
        except (ValueError, MemoryError) as error:
            reply = json.dumps([type(error).__name__, str(error)])
        sys.stdout.buffer.write(f"{reply}\n".encode())
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(float(sys.argv[1]), int(sys.argv[2]))
