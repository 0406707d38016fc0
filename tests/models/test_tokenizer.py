import json

import numpy as np
import pytest

from puzzle.errors import CheckpointError, DatasetError
from puzzle.models import tokenizer

pytest.importorskip("tokenizers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "##s", "sat", "zoe", "Zoë", "!"]


def writeVocabulary(folder, encoding="utf-8", newline="\n", **settings):
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n", encoding, newline=newline)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_vocabulary_alone_gives_padded_ids_and_texts_again(encoding, newline, tmp_path):
    encode = tokenizer(writeVocabulary(tmp_path, encoding, newline))
    ids = encode(np.array(["The cats sat!", "Zoë [MASK] dog", ""]))

    assert ids.tolist() == [[2, 5, 6, 7, 8, 11, 3], [2, 9, 4, 1, 3, -1, -1], [2, 3, *[-1] * 5]]
    assert encode.decode(ids) == ["the cats sat!", "zoe", ""]
    assert encode.decode(ids[1], keepSpecial=True) == "[CLS] zoe [MASK] [UNK] [SEP]"


def test_its_settings_are_followed_also_after_saving(tmp_path, caplog):
    writeVocabulary(tmp_path, do_lower_case=False, model_max_length=4, truncation_side="left")
    (tmp_path / "added_tokens.json").write_text('{"dog": 12}')
    tokenizer(tmp_path).save(tmp_path / "copy")
    encode = tokenizer(tmp_path / "copy")

    assert (encode("the Zoë dog", maxLength=9).tolist(), caplog.text) == ([[2, 5, 10, 12, 3]], "")
    assert encode("the Zoë dog").tolist() == [[2, 10, 12, 3]]
    assert "cut to the model's 4 tokens" in caplog.text


def test_pairs_come_with_their_segments(tmp_path):
    encode = tokenizer(writeVocabulary(tmp_path))
    for ids, segments in (encode(["the cat", "cat"], ["sat", "!"]), encode([("the cat", "sat"), ("cat", "!")])):
        assert ids.tolist() == [[2, 5, 6, 3, 8, 3], [2, 6, 3, 11, 3, -1]]
        assert segments.tolist() == [[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0]]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda encode: encode(["cat", float("nan")]), "item 1 must be a text, got nan"),
        (lambda encode: encode([("a", "b"), "c"]), "item 1 must be a pair of texts"),
        (lambda encode: encode(["a", "b"], ["c"]), "a second text for each of 2, got 1"),
        (lambda encode: encode("\udc80"), "not valid Unicode"),
        (lambda encode: encode(b"cat"), "got a bytes"),
        (lambda encode: encode("cat", maxLength=2), "maxLength must be an integer of at least 3"),
        (lambda encode: encode.decode([0.5]), "expected integer ids"),
    ],
)
def test_wrong_input_is_named(use, message, tmp_path):
    with pytest.raises(DatasetError, match=message):
        use(tokenizer(writeVocabulary(tmp_path)))


def test_faulty_files_are_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"neither tokenizer\.json nor vocab\.txt"):
        tokenizer(tmp_path)
    with pytest.raises(CheckpointError, match=r"tokenizer_class .* got 'BertJapaneseTokenizer'"):
        tokenizer(writeVocabulary(tmp_path, tokenizer_class="BertJapaneseTokenizer"))
    with pytest.raises(CheckpointError, match="has no line '<s>'"):
        tokenizer(writeVocabulary(tmp_path, cls_token="<s>"))
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is damaged"):
        tokenizer(tmp_path)
