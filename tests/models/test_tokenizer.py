import json

import numpy as np
import pytest

from puzzle.errors import CheckpointError, DatasetError
from puzzle.models import tokenizer

library = pytest.importorskip("tokenizers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "##s", "sat", "zoe", "Zoë", "!"]


def writeVocabulary(folder, encoding="utf-8", newline="\n", **settings):
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n", encoding, newline=newline)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_vocabulary_alone_gives_padded_ids_and_texts_again(encoding, newline, tmp_path):
    encode = tokenizer(writeVocabulary(tmp_path, encoding, newline))
    ids = encode(np.array(["The cats sat!", "Zoë [MASK] dog", ""]))

    assert ids.tolist() == [[2, 5, 6, 7, 8, 11, 3], [2, 9, 4, 1, 3, -1, -1], [2, 3, *[-1] * 5]]
    assert encode.decode(ids) == ["the cats sat!", "zoe", ""]
    assert encode.decode(ids[1], keepSpecial=True) == "[CLS] zoe [MASK] [UNK] [SEP]"


def test_spaces_after_a_word_are_no_part_of_it_and_other_separators_are(tmp_path):
    (tmp_path / "vocab.txt").write_text(" \t\n".join(["\u2028", *WORDS]), "utf-8")

    assert tokenizer(tmp_path)("the cat").tolist() == [[3, 6, 7, 4]]


def test_its_settings_are_followed_also_after_saving(tmp_path, caplog):
    writeVocabulary(tmp_path, do_lower_case=False, model_max_length=4, truncation_side="left")
    (tmp_path / "added_tokens.json").write_text('{"dog": 12}')
    tokenizer(tmp_path).save(tmp_path / "copy")
    encode = tokenizer(tmp_path / "copy")

    assert (encode("the Zoë dog", maxLength=9).tolist(), caplog.text) == ([[2, 5, 10, 12, 3]], "")
    assert encode("the Zoë dog").tolist() == [[2, 10, 12, 3]]
    assert "cut to the model's 4 tokens" in caplog.text


@pytest.mark.parametrize(
    ("settings", "text", "expected"),
    [
        ({"do_lower_case": False}, "Zoë", [10]),
        ({"strip_accents": False}, "Zoë", [1]),
        ({"tokenize_chinese_chars": False}, "猫猫", [1]),
        ({"split_special_tokens": True}, "[MASK]", [1, 1, 1]),
    ],
)
def test_the_settings_overrule_tokenizer_json(settings, text, expected, tmp_path):
    tokenizer(writeVocabulary(tmp_path)).save(tmp_path)
    before = tokenizer(tmp_path)(text).tolist()

    assert before != tokenizer(writeVocabulary(tmp_path, **settings))(text).tolist() == [[2, *expected, 3]]


def test_a_space_is_added_before_bytes_if_the_settings_ask(tmp_path):
    library.ByteLevelBPETokenizer({"a": 0, "Ġ": 1}, []).save(str(tmp_path / "tokenizer.json"))
    assert tokenizer(tmp_path)("a").tolist() == [[0]]

    (tmp_path / "tokenizer_config.json").write_text('{"add_prefix_space": true}')
    assert tokenizer(tmp_path)("a").tolist() == [[1, 0]]


def test_an_id_past_any_vocabulary_is_refused(tmp_path):
    with pytest.raises(DatasetError, match="too large to be an id"):
        tokenizer(writeVocabulary(tmp_path)).decode([2**40])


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
