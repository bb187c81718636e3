"""Chats and chat templates: rendering a chat, and finding its answers in the text."""
