"""Configs and text data are decoded alike: rightly, or with a message that names the line."""

import json

import pytest

import elf
from elf.config import layers
from tests.data.sources import inputs

GERMAN = "„Das macht Spaß“, sagte die Bäckerin, und über die Straße lief ein großer Hund."
FRENCH = "L\u2019été dernier, nous sommes allés à la mer avec sa sœur, et le dîner a coûté 20 €."
RUSSIAN = "Вечером мы долго гуляли по набережной и говорили про книги, которые прочли летом."
JAPANESE = "今日は天気が良いので、友達と一緒に公園へ散歩に行きました。"
SYMBOLS = ["elf™", "∂L/∂w", "λ→0", "€5", "20.0 ± 1.2", "charset: cp1252, café", "😀" * 3000, JAPANESE * 100]


@pytest.fixture(params=["yaml", "json", "jsonl", "txt"])
def read(request, tmp_path):
    """Gives back a text from line 2 of a file, which `encode` turns into bytes."""
    kind, path = request.param, tmp_path / f"a.{request.param}"

    def round_trip(text, encode):
        quoted = json.dumps(text, ensure_ascii=False)
        contents = {
            "yaml": f"steps: 1\ntext: {quoted}\n",
            "json": f'{{"steps": 1,\n"text": {quoted}}}\n',
            "jsonl": f'{{"text": "plain"}}\n{{"text": {quoted}}}\n',
            "txt": f"plain\n{text}",
        }
        path.write_bytes(encode(contents[kind]))
        if kind in ("yaml", "json"):
            return layers.read(path).values["text"]
        return inputs(path, cache_dir=str(tmp_path / "cache")).train.source[1]["text"]

    return round_trip


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_without_a_warning_whatever_it_holds(read, encoding):
    text = " ".join([GERMAN, RUSSIAN, *SYMBOLS])
    assert read(text, lambda content: content.encode(encoding)) == text


@pytest.mark.parametrize(("text", "encoding"), [(FRENCH, "cp1252"), (JAPANESE, "shift_jis")], ids=range(2))
def test_a_legacy_encoding_is_refused_at_its_first_line(read, text, encoding):
    with pytest.raises(elf.ConfigError, match=r"a\.\w+:2 is not valid Unicode.*iconv"):
        read(text, lambda content: content.encode(encoding))


def test_a_bad_byte_in_utf_8_is_named_by_its_line_and_a_replacement_character_is_not(read):
    with pytest.raises(elf.ConfigError, match=r"a\.\w+:4 is not valid Unicode"):
        read(RUSSIAN * 1000 + "\ufffd", lambda content: content.rstrip().encode() + b"\n\nna\xefve\n")
