"""Which tokens of a chat, of a completion and of labelled ids are trained on."""

import itertools
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import elf
from elf.recipes.lm import LanguageModel, sparse_head
from elf.recipes.text import head
from tests import runs
from tests.data.sources import inputs, write, write_shards
from tests.recipes.pretrained.models import SPECIAL, TEMPLATE, chat, command, config, starting_scores, write_model


def marked(rows, model="model", source=None, **options):
    """Each example as text, with its trained tokens in brackets."""
    task, texts = LanguageModel(pretrained=str(model), **options), []
    for row in inputs(source or write("rows.jsonl", rows), task).train.source:
        for places in np.split(np.arange(row["length"]), np.flatnonzero(row["starts"])[1:]):
            text = ""
            for is_trained, run in itertools.groupby(places, row["trained"].__getitem__):
                part = "".join(SPECIAL[n - 256] if n > 255 else chr(n) for n in row["ids"][list(run)].tolist())
                text += f"[{part}]" if is_trained else part
            texts.append(text)
    return sorted(texts)


ONE_TURN = "<|turn|>user: hi<|over|>\n<|turn|>assistant: [yo<|over|>]"
USER, ASSISTANT = chat("hi", "yo")["messages"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (chat("hi", " yo\n"), ONE_TURN),
        (chat("hi", "yo", "bye"), ONE_TURN),
        (chat("hi", "yo", "yo", "hi"), f"{ONE_TURN}\n<|turn|>user: yo<|over|>\n<|turn|>assistant: [hi<|over|>]"),
        (chat("hi", ""), ONE_TURN.replace("yo", "")),
        ({"messages": [USER, ASSISTANT | {"content": [{"type": "text", "text": "yo"}]}]}, ONE_TURN),
        ({"prompt": [USER], "completion": [ASSISTANT]}, ONE_TURN),
        ({"prompt": "2+2=", "completion": "4"}, "2+2=[4<|end|>]"),
        ({"input_ids": list(b"abcde"), "labels": [-100, 98, -100, 100, -100]}, "a[b]c[d]"),
        ({"text": "abc"}, "a[bc<|end|>]"),
        (chat("{{ 7 * 7 }}", "{% x %}"), ONE_TURN.replace("hi", "{{ 7 * 7 }}").replace("yo", "{% x %}")),
    ],
)
def test_the_trained_tokens(row, expected):
    assert marked([row], write_model()) == [expected]


@settings(max_examples=15)
@given(st.lists(st.lists(st.text("ab:\n", max_size=4).map(str.strip), min_size=2, max_size=4), min_size=2, max_size=9))
def test_any_chats_in_any_shards_are_packed_whole_and_only_the_replies_count(tmp_path_factory, chats):
    folder = tmp_path_factory.mktemp("chats")
    source = write_shards(folder / "{}.parquet", [chat(*turns) for turns in chats], [1, len(chats) - 1])
    replies = [re.findall(r"\[(.*?)<\|over\|>\]", text, re.S) for text in marked([], write_model(folder / "m"), source)]
    assert sorted(replies) == sorted(turns[1::2] for turns in chats)


def test_long_examples_are_cut_and_counted_and_so_are_those_with_nothing_to_train_on():
    rows = [{"prompt": "a" * size, "completion": "bbb"} for size in (1, 4, 9)] + [{"input_ids": [1], "labels": [-100]}]
    with pytest.warns(elf.ElfWarning) as told:
        assert marked(rows, write_model(), context=5) == ["a[bbb<|end|>]", "aaaa[bb]"]
    cut, empty = (str(warning.message) for warning in told)
    assert re.match(r"2 of 4 examples are longer .*rows\.jsonl:2\. That leaves 1 with no token.*context of 12", cut)
    assert re.match(r"1 of 4 examples have no token to train on.*rows\.jsonl:4", empty)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": "hi"}, "must be a list"),
        ({"messages": [{"from": "human", "value": "hi"}]}, "Each needs a `role` and a `content`"),
        ({"messages": [USER, {"role": "assistant", "content": 3}]}, "is 3, and must be text"),
        ({"messages": [USER, {"role": "Assistant", "content": "a"}]}, "the role 'Assistant'. Write 'assistant'"),
        ({"messages": [{"role": " user ", "content": "a"}, ASSISTANT]}, "the role ' user '. Write 'user'"),
        ({"prompt": "a", "completion": [ASSISTANT]}, "Both must be text, or both lists"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "Do not shift them"),
        ({"question": "a"}, "give `messages`"),
    ],
)
def test_a_bad_row_is_named_with_its_line(row, message):
    with pytest.raises(elf.ConfigError, match=rf"rows\.jsonl:2.*{message}"):
        marked([chat("hi", "yo"), row], write_model())


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "the tokenizer has no chat template"),
        ("{% for m in messages %}", "line 1 of the chat template .* is not valid"),
        ("{{ raise_exception('Roles must alternate.') }}", r"rows\.jsonl:1 .*Roles must alternate"),
        ("{{ messages[0].content }}", "leaves out message 2"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.pop() }}", "SecurityError"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_an_error(template, message):
    with pytest.raises(elf.ConfigError, match=message):
        marked([chat("hi", "yo")], write_model(template=template))


@pytest.mark.parametrize("packing", ["windows", "stream"])
def test_with_another_packing_a_chat_gets_a_warning(packing):
    task = LanguageModel(pretrained=write_model(), packing=packing, context=8)
    with pytest.warns(elf.ElfWarning, match=r"rows\.jsonl:2 has 'messages'.*Set it to documents"):
        inputs(write("rows.jsonl", [{"text": "plain"}, chat("hi", "yo")]), task)


def test_a_changed_template_is_not_answered_from_the_cache():
    write("rows.jsonl", [chat("hi", "yo")])
    assert marked([], write_model(), "rows.jsonl") == [ONE_TURN]
    Path("model/chat_template.jinja").write_text(TEMPLATE.replace(": ", "> "))
    assert marked([], "model", "rows.jsonl") == [ONE_TURN.replace(": ", "> ")]


def test_the_plan_shows_an_example_with_its_trained_tokens_marked(capsys):
    assert command("plan", config(write_model(), [chat("hi", "yo")] * 9, lora={})) == 0
    output = capsys.readouterr().out
    assert "<|turn|>user: hi<|over|>\n<|turn|>assistant: [[yo<|over|>]]" in output
    assert "LoRA of rank 8 adapts 14 weights." in output and "are stored once" in output


@pytest.mark.slow
def test_a_resume_notices_that_other_tokens_are_trained_on():
    rows = [{"prompt": "a" * size, "completion": "bb"} for size in range(1, 40)]
    runs.train(config(write_model(), rows), "run", 1)
    with pytest.raises(elf.ConfigError, match="the training examples are not those"):
        elf.train(config("model", [*rows[:-1], {"prompt": "a" * 39 + "b", "completion": "b"}]), "run")


@pytest.mark.slow
def test_a_fine_tuned_model_gets_the_prompt_through_its_template_and_stops_after_its_reply(capsys):
    settings = config(write_model(), steps=150)
    before = starting_scores(settings, capsys)["loss"]
    elf.train(settings, "run")
    assert runs.records("run")[-1]["eval/raw/loss"] < 0.1 < 5 < before

    def sample(*flags):
        capsys.readouterr()
        assert runs.command("sample", "--workdir=run", "--num_samples=1", *flags) == 0
        return capsys.readouterr().out

    assert sample("--prompt=say ccc", "--temperature=0") == "ccc\n"
    assert sample("--prompt=say bb", "--temperature=3", "--top_p=0.001") == "bb\n"
    assert sample("--prompt=say bb", "--chat=false", "--length=1").startswith("say bb")


@pytest.mark.parametrize("argument", [0, 1], ids=["head", "features"])
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_the_head_for_trained_tokens_alone_has_the_values_and_gradients_of_the_whole(share, argument):
    rng = np.random.default_rng(0)
    inputs = {"head": np.float32(rng.normal(size=(8, 11)))}, np.float32(rng.normal(size=(3, 100, 8)))
    targets, is_trained = jax.device_put((rng.integers(11, size=(3, 100)), rng.random((3, 100)) < share))

    def total(params, features, is_sparse):
        if is_sparse:
            losses, normalizers = sparse_head.losses_and_normalizers(params, features, targets, is_trained, None)
        else:
            losses, normalizers = head.losses_and_normalizers(params, features, targets, None)
        return ((losses + 0.1 * normalizers**2) * is_trained).mean()

    both = jax.jit(lambda *x: [jax.value_and_grad(total, argument)(*x, is_sparse) for is_sparse in (True, False)])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6), *both(*inputs))


@pytest.mark.slow
def test_z_loss_counts_in_training_and_not_in_the_perplexity():
    write_model()
    for z_loss in (0, 0.01):
        elf.train(config(task={"z_loss": z_loss}, steps=1, optimizer={"learning_rate": 0}), f"run{z_loss}")
    plain, penalised = runs.records("run0")[-1], runs.records("run0.01")[-1]
    # The random logits have a variance of about 16 x 0.3^2, and half of that adds to the log of their 264 terms.
    assert penalised["train/z_loss"] == pytest.approx(0.01 * (np.log(264) + 0.72) ** 2, rel=0.2)
    assert penalised["train/loss"] - penalised["train/z_loss"] == pytest.approx(plain["train/loss"], rel=1e-5)
    for name in ("train/perplexity", "eval/raw/loss"):
        assert penalised[name] == pytest.approx(plain[name], rel=1e-4)
