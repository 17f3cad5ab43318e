"""Rendering a conversation with the model's own chat template, and finding in the result what the model must write.

Templates are programs. Few mark the assistant's turns and many rewrite earlier ones, so nothing is assumed of them:

    template   runs one, and finds by probing in what form it wants messages
    grammar    finds by probing how it opens and closes the assistant's turns
    marks      renders a conversation a second time with marks in it, which show where each part went
    targets    works out from marks and grammar which text the model writes
    reasoning  puts back the last turn's reasoning where a template drops it
    spelling   keeps a message that spells a turn token from becoming one
    format     joins these
"""

from longctx.data.chat.format import ChatFormat

__all__ = ["ChatFormat"]
