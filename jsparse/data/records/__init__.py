"""Records say what a row teaches: a text, token ids, a pair or a chat."""
