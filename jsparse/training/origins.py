"""What a run folder or an export says about the model in it. This reads no weights, and needs no JAX."""

from pathlib import Path

from jsparse.formats.weights import Description, read_description
from jsparse.models.config import GPTConfig
from jsparse.training.run_config import differences
from jsparse.training.run_folder import read_record
from jsparse.training.settings import flatten

# The weights mean the same under any of these. Learned positions fix the context by their shape.
_FREE = ("dropout", "attention_dropout", "block_size")


def describe(origin: Path) -> Description | None:
    if not origin.is_dir():
        return read_description(origin)
    record = read_record(origin)
    return Description(record.config.model, str(origin.resolve()), record.tokenizer_fingerprint)


def check_origin(origin: Path, model: GPTConfig, tokenizer_fingerprint: str) -> None:
    """Refuse settings under which the weights of `origin` would be another model."""
    if (description := describe(origin)) is None:
        return
    if description.tokenizer_fingerprint != tokenizer_fingerprint:
        raise ValueError(f"--init_from {origin} was trained with another --tokenizer; give {description.tokenizer}")
    fixed = {name: value for name, value in flatten(model).items() if name not in _FREE}
    if changed := differences(fixed, flatten(description.model)):
        raise ValueError(f"--init_from {origin} does not fit {changed}; leave that out")
