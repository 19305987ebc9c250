"""Chats: the shapes of their records, their templates, and what of them is trained."""
