"""What a record means: text, a conversation or token ids, whichever way its file spells that."""

from longctx.data.rows.kinds import RowReader
from longctx.data.rows.types import Conversation, Message, Record, Row, Text, Tokens, ToolCall

__all__ = ["Conversation", "Message", "Record", "Row", "RowReader", "Text", "Tokens", "ToolCall"]
