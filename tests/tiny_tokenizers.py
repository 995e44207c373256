"""Tokenizers of the two common kinds, with a token for every byte."""

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"


def byte_tokenizer(template=TEMPLATE):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


def sentencepiece_tokenizer():
    """As Llama 2's: it adds a BOS token and a space, and decoding strips a space at the start."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = ["<s>", "▁", *letters, *(f"▁{x}" for x in letters)]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    merges = [("▁", x) for x in letters]
    core = Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, merges, byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", chat_template=TEMPLATE
    )
