"""Configs and text data are decoded alike: rightly, or with a message that names the line."""

import json

import pytest

import elf
from elf.config import layers
from elf.recipes.lm.task import LanguageModel
from tests import runs
from tests.data.sources import inputs

GERMAN = "„Das macht Spaß“, sagte die Bäckerin, und über die Straße lief ein großer Hund."
FRENCH = "L\u2019été dernier, nous sommes allés à la mer avec sa sœur, et le dîner a coûté 20 €."
FINNISH = "Tänään on hyvä päivä lähteä järvelle, sillä sää on lämmin ja tuuli on tyyntynyt."
SPARSE = "Zwei Männer stehen am Herd und bereiten Essen zu, und ein Kind in einem Kleid geht in ein Spielhaus. " * 8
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
        return inputs(path, cache_dir=str(tmp_path / f"cache{hash(text)}")).train.source[1]["text"]

    return round_trip


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_without_a_warning_whatever_it_holds(read, encoding):
    for text in [GERMAN, RUSSIAN, *SYMBOLS]:
        assert read(text, lambda content: content.encode(encoding)) == text


@pytest.mark.parametrize("text", [GERMAN, FRENCH, FINNISH], ids=["German", "French", "Finnish"])
def test_windows_1252_is_read_with_a_warning(read, text):
    with pytest.warns(elf.ElfWarning, match=r"a\.\w+:2 .*Windows-1252"):
        assert read(text, lambda content: content.encode("cp1252")) == text


@pytest.mark.parametrize(
    ("text", "encoding"), [(RUSSIAN, "cp1251"), (RUSSIAN, "koi8_r"), (JAPANESE, "shift_jis")], ids=range(3)
)
def test_another_legacy_encoding_is_refused_at_its_first_line(read, text, encoding):
    with pytest.raises(elf.ConfigError, match=r"a\.\w+:2 is not valid Unicode.*iconv"):
        read(text, lambda content: content.encode(encoding))


@pytest.mark.parametrize(
    "text", [RUSSIAN, JAPANESE, GERMAN * 100, SPARSE], ids=["Russian", "Japanese", "long", "sparse"]
)
def test_a_bad_byte_in_utf_8_is_named_by_its_line(read, text):
    with pytest.raises(elf.ConfigError, match=r"a\.\w+:4 is not valid Unicode"):
        read(text, lambda content: content.rstrip().encode() + b"\n\nna\xefve\n")


def test_the_encoding_is_found_after_any_amount_of_ascii(tmp_path):
    (tmp_path / "a.txt").write_bytes((("plain " * 100 + "\n") * 1000 + FRENCH).encode("cp1252"))
    with pytest.warns(elf.ElfWarning, match=r"a\.txt:1001 .*Windows-1252"):
        assert inputs(tmp_path / "a.txt").train.source[1000]["text"] == FRENCH


@pytest.mark.parametrize("tokenizer", ["bytes", "characters"])
def test_a_run_that_reuses_the_cache_is_warned_of_windows_1252_too(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_bytes(FRENCH.encode("cp1252"))
    for _ in range(2):
        with pytest.warns(elf.ElfWarning, match="Windows-1252") as told:
            inputs(tmp_path / "a.txt", LanguageModel(tokenizer=tokenizer, context=8))
        assert len(told) == 1


@pytest.mark.slow
def test_a_run_that_began_on_garbled_text_goes_on_with_it(tmp_path):
    """elf 0.1 began such runs. Here the garbled text is first given as UTF-8, which a new run accepts."""
    legacy, path = f"{RUSSIAN} Ѓ\n".encode("cp1251") * 4, tmp_path / "a.txt"
    task = {"name": "lm", "context": 4, "layers": 1, "heads": 1, "width": 4}
    config = runs.config(task=task, data={"train": str(path), "eval": {"train": f"{path}[:40]"}})
    path.write_text(legacy.decode("cp1252", "replace"), "utf-8")
    runs.train(config, tmp_path / "run", 2)
    path.write_bytes(legacy)
    with pytest.raises(elf.ConfigError, match="iconv"):
        elf.train(config, tmp_path / "new")
    with pytest.warns(elf.ElfWarning, match="Windows-1252"):
        elf.train(config, tmp_path / "run")
    assert runs.saved(tmp_path / "run")[-1] == 4
