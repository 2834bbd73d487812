"""Approvals in a chat with an agent. This needs the extra `agents`."""

try:
    from ._review import ReviewMiddleware
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"status_saver.agents needs LangChain: pip install 'status-saver[agents]'. ({error})"
    ) from error
from ._send import asend_message, send_message

__all__ = ["ReviewMiddleware", "asend_message", "send_message"]
