"""The files, tokenizer and template that several tests of data share."""

from pathlib import Path

from jsparse.data.tokenizers.loading import load_tokenizer

CHATS, STORED = Path(__file__).parent / "chats", Path(__file__).parent / "stored"
TINY = str(CHATS / "byte_level")
BYTES = load_tokenizer("bytes")
ARROWS = "{% for m in messages %}{{ m.role[0] }}>{{ m.content }}{{ eos_token }}{% endfor %}"


def exported(tokenizer, folder):
    folder.mkdir(exist_ok=True)
    for name, content in tokenizer.hub_files().items():
        (folder / name).write_bytes(content)
    return folder
