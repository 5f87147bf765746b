"""From a user's files to batches. Imports point down: sources, tokens, tokenizers, chat, readers, records."""
