"""Readers and writers of text, video and weight files."""
