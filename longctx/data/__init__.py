"""From a user's files to batches.

    sources/      find the files or the Hub's dataset, and read them as records
    rows/         say what a record means: text, a conversation, token ids or a preference pair
    chat/         render a conversation with the model's template, and find its targets
    documents     tokenize rows into documents, which `corpus` keeps in `cache`
    selection     take a share of a dataset's rows, or hold some out
    packing, mix  pack documents into rows of max_length, and order those
    steps         deal each optimizer step's rows to the ranks

Whatever a row says is trained as meant, or counted in `notes` for `report` to show, or refused by name.
"""
