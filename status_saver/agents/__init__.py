"""A user's message to an agent whose thread may be waiting, stopped or failed."""

from ._send import asend_message, astream_message, send_message, stream_message

__all__ = ["asend_message", "astream_message", "send_message", "stream_message"]
