"""Chat templates and loss masks: rendering a chat, and finding the assistant's answers in the text."""
