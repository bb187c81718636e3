"""Dataset formats: which columns of a row hold a text, a prompt and its response, a chat or token ids."""
