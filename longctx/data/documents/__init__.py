"""Documents of token ids, and how rows become them.

document   a document, which may be a trunk with branches
branches   joining sequences that begin alike into one document
pairs      a preference pair as one document
encoder    tokenizing a dataset's rows, and fitting them to max_length
"""

from longctx.data.documents.document import Document, Status
from longctx.data.documents.encoder import DATA_VERSION, Encoder

__all__ = ["DATA_VERSION", "Document", "Encoder", "Status"]
