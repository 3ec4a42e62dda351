"""Logs to a Trace: text to chunks, chunks to messages, messages to segments, segments to runs."""
