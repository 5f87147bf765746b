"""What a model writes for one prompt, in the middle of its training."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from jsparse.config.run import RunConfig
from jsparse.data.dataset import Dataset
from jsparse.data.records.values import check_whole
from jsparse.inference.generation import Generation, answer, continuation, prompt_ids, write
from jsparse.names import replace_leaves
from jsparse.printable import printable
from jsparse.runs.loop import Hook, Loop

_GREEDY = Generation(max_new_tokens=100, temperature=0)


class Sample(Hook):
    def __init__(self, loop: Loop) -> None:
        self.interval = 0 if loop.job.sample is None else loop.config.reporting.eval_interval

    def on_start(self, loop: Loop) -> None:
        if loop.config.reporting.eval_at_start:
            self._show(loop)

    def on_step(self, loop: Loop) -> None:
        if loop.is_due(self.interval):
            self._show(loop)

    def _show(self, loop: Loop) -> None:
        if loop.job.sample is not None and not loop.quiet:
            with loop.untimed():
                text = loop.job.sample(loop.trainer.evaluation_model, loop.state.weights)
            loop.log(f"step {loop.step}  sample: {printable(text)}")


class ProgressSample:
    """Writes for one prompt. The prompt is a user's turn if the run trains on chats, and else the start of a text."""

    def __init__(self, prompt: str, config: RunConfig, data: Dataset) -> None:
        check_on_one_device(config, "sample_prompt")
        self.prompt, self.tokenizer, self.chat = prompt, data.tokenizer, any(file.chat_template for file in data.files)
        try:
            check_whole(prompt)
            if self.chat:
                self.ids = data.tokenizer.encode_chat([{"role": "user", "content": prompt}]).tolist()
            else:
                parse, as_text = config.dataset.parse_special_tokens, config.dataset.special_tokens_as_text
                self.ids = prompt_ids(data.tokenizer, prompt, parse=parse, as_text=as_text)
            data.tokenizer.check_rows(self.ids, config.model.vocab_size, "it")
        except ValueError as error:
            raise ValueError(f"`sample_prompt`: {error}") from None

    def __call__(self, abstract: nnx.Module, weights: Mapping[str, jax.Array]) -> str:
        stop_ids = self.tokenizer.stop_ids if self.chat else self.tokenizer.end_ids
        (ids,) = write(local_model(abstract, weights), self.tokenizer, [self.ids], _GREEDY, stop_ids)
        text = answer(self.tokenizer, ids) if self.chat else continuation(self.tokenizer, self.prompt, ids)
        return f"{text} [cut off]" if len(ids) == _GREEDY.max_new_tokens else text


def check_on_one_device(config: RunConfig, setting: str) -> None:
    """Refuse a `setting` that makes the model write, if no device holds all of the model."""
    execution = config.execution
    apart = {"shard_weights": execution.shard_weights, "tensor_parallel": execution.tensor_parallel > 1}
    for other, given in (apart | {"offload": execution.offloads}).items():
        if given:
            raise ValueError(f"`{setting}` needs the whole model on one device; leave out it or `{other}`")


def local_model(abstract: nnx.Module, weights: Mapping[str, jax.Array]) -> Any:
    """Return the model with this process's first replica of `weights`, which is not copied."""
    graph, state = nnx.split(abstract)
    local = {name: weight.addressable_data(0) for name, weight in weights.items()}
    return nnx.merge(graph, replace_leaves(state, local))
