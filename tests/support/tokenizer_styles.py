"""Small tokenizers in each of the styles that checkpoints use. Ids 0 to 2 are special in all of them."""

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.support import checkpoints

SPECIAL = ["<|start|>", "<|end|>", "<|stop|>"]
CORPUS = ["The sky is blue, and the worlds are é 世界."]


def _as_transformers_tokenizer(backend):
    backend.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=checkpoints.TEMPLATE
    )


def _with_fallback_bytes(prepends_space):
    merges = [("▁", "T"), ("▁T", "h"), ("▁Th", "e"), ("▁", "b"), ("l", "u"), ("lu", "e"), ("▁b", "lue")]
    merges += [("▁", "▁")]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Thebluasryé世."]
    pieces += ["".join(pair) for pair in merges]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    encode_steps = [normalizers.Replace(" ", "▁")]
    decode_steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if prepends_space:
        encode_steps.insert(0, normalizers.Prepend("▁"))
        decode_steps.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = normalizers.Sequence(encode_steps)
    backend.decoder = decoders.Sequence(decode_steps)
    return _as_transformers_tokenizer(backend)


def _trained(model, trainer, pre_tokenizer, decoder, **options):
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizer
    backend.decoder = decoder
    backend.train_from_iterator(CORPUS, trainer(special_tokens=SPECIAL, show_progress=False, **options))
    return _as_transformers_tokenizer(backend)


def llama2():
    return _with_fallback_bytes(prepends_space=True)


def gemma():
    return _with_fallback_bytes(prepends_space=False)


def metaspace():
    return _trained(models.BPE(), trainers.BpeTrainer, pre_tokenizers.Metaspace(), decoders.Metaspace())


def word_piece():
    model = models.WordPiece(unk_token=SPECIAL[2])
    return _trained(model, trainers.WordPieceTrainer, pre_tokenizers.Whitespace(), decoders.WordPiece())


def word_suffix():
    return _trained(
        models.BPE(),
        trainers.BpeTrainer,
        pre_tokenizers.Whitespace(),
        decoders.BPEDecoder(),
        end_of_word_suffix="</w>",
    )


STYLES = {
    "byte_level": checkpoints.tokenizer,
    "llama2": llama2,
    "gemma": gemma,
    "metaspace": metaspace,
    "word_piece": word_piece,
    "word_suffix": word_suffix,
}
