"""The names in a folder of sentence-transformers, and those that its modules have in a converted model."""

MODULES = "modules.json"
"""Lists the encoder, and then each module after it with its folder, such as `1_Pooling`."""

HEAD = "sentence_head"
"""The submodule that has all the modules after the encoder."""

EMBEDDING = "sentence_embedding"
"""The output that has its result."""

TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_FILES = ("tokenizer.json", TOKENIZER_CONFIG, "special_tokens_map.json")
OLDER_TOKENIZER_FILES = (
    "added_tokens.json", "merges.txt", "sentencepiece.bpe.model", "spiece.model", "tokenizer.model", "vocab.json",
    "vocab.txt",
)  # fmt: skip
"""A tokenizer needs these only if it has no `tokenizer.json`."""


def member_in(folder: str) -> str:
    """The module in `2_Dense` is the head's `dense_2`."""
    position, _, kind = folder.partition("_")
    return f"{kind.lower()}_{position}"
