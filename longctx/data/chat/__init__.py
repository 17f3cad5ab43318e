"""Rendering a conversation with the model's own chat template, and finding in the result what the model must write.

Templates are programs. Few mark the assistant's turns and many rewrite earlier ones, so nothing is assumed of them:

    template   runs one, and finds by probing in what form it wants messages
    grammar    finds by probing how it opens and closes the assistant's turns
    adapting   moves reasoning and results to where it looks for them
    marks      renders a conversation a second time with marks in it, which show where each part went
    targets    works out from marks and grammar which text the model writes
    account    counts the parts that are missing
    reasoning  knows the tags around reasoning, and how the model writes it
    spelling   keeps a message that spells a turn token from becoming one
    renderer   joins these, and puts back the last turn's reasoning where the template drops it
    branches   gives each earlier turn that the template rewrites the context that it has at inference
    format     chooses among a tokenizer's templates, and among the kinds of target
"""

from longctx.data.chat.branches import Branched
from longctx.data.chat.format import ChatFormat

__all__ = ["Branched", "ChatFormat"]
