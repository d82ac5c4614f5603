"""A tokenizer from a bare SentencePiece model, such as ERNIE's, whose class is in its repository's code.

transformers can read one too, but its release for Python 3.10 fails on a unigram model, and gives other ids
than SentencePiece for a model that adds a space before the text.
"""

from pathlib import Path
from typing import Any

from sentencepiece import sentencepiece_model_pb2 as proto
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from fastdeploy_lite.model_executor.checkpoint_json import read_json

SPACE = "\u2581"
Piece = proto.ModelProto.SentencePiece


def from_sentencepiece(folder: Path) -> Any:
    source = proto.ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    settings = read_json(folder / "tokenizer_config.json")
    named = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token") and not isinstance(value, bool)
    }
    backend = Tokenizer(_model(source))
    backend.normalizer = _normalizer(source.normalizer_spec)
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    )

    # By id: its text, and whether it is special.
    added = {
        index: (piece.piece, piece.type != Piece.USER_DEFINED)
        for index, piece in enumerate(source.pieces)
        if piece.type in (Piece.UNKNOWN, Piece.CONTROL, Piece.USER_DEFINED)
    }
    if (folder / "added_tokens.json").exists():
        added |= {index: (text, False) for text, index in read_json(folder / "added_tokens.json").items()}
    for index, token in settings.get("added_tokens_decoder", {}).items():
        added[int(index)] = token["content"], token["special"]
    special = {*named.values(), *settings.get("additional_special_tokens", [])}
    in_order = sorted(added.items())
    backend.add_tokens(
        [AddedToken(text, normalized=False, special=own or text in special) for _, (text, own) in in_order]
    )
    for index, (text, _) in in_order:
        if backend.token_to_id(text) != index:
            raise ValueError(f"the added token {text!r} cannot have the id {index}")
    if settings.get("add_bos_token"):
        first = named["bos_token"]
        backend.post_processor = processors.TemplateProcessing(
            [first, "$A"], special_tokens=[(first, backend.token_to_id(first))]
        )

    template_file = folder / "chat_template.jinja"
    template = (
        template_file.read_text("utf-8-sig") if template_file.exists() else settings.get("chat_template")
    )
    known = {name: text for name, text in named.items() if backend.token_to_id(text) is not None}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **known)


def _model(source: Any) -> Any:
    trainer = source.trainer_spec
    if trainer.model_type == trainer.UNIGRAM:
        return models.Unigram(
            [(piece.piece, piece.score) for piece in source.pieces], trainer.unk_id, trainer.byte_fallback
        )
    # SentencePiece's BPE joins any two neighbours that make a piece, the piece with the best score first.
    ids = {piece.piece: index for index, piece in enumerate(source.pieces)}
    ranked = sorted(
        (piece for piece in source.pieces if piece.type == Piece.NORMAL), key=lambda piece: -piece.score
    )
    halves = (
        (text[:cut], text[cut:]) for text in (piece.piece for piece in ranked) for cut in range(1, len(text))
    )
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    unknown = source.pieces[trainer.unk_id].piece
    return models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)


def _normalizer(spec: Any) -> Any:
    steps: list[Any] = (
        [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    )
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
