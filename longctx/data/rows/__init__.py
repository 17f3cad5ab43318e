"""What a record means: text, a conversation, token ids or a preference pair, whichever way its file spells that."""

from longctx.data.rows.kinds import RowReader
from longctx.data.rows.types import Conversation, Message, Pair, Reading, Record, Row, Text, TokenPair, Tokens, ToolCall

__all__ = [
    "Conversation", "Message", "Pair", "Reading", "Record", "Row", "RowReader", "Text", "TokenPair", "Tokens",
    "ToolCall",
]  # fmt: skip
