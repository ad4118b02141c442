"""Which tokens of a chat, of a completion and of labelled ids are trained on."""

import re
import warnings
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
from tests.recipes.pretrained.models import TEMPLATE, chat, command, config, marked, starting_scores, write_model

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
        ({"input_ids": list(b"abcd"), "completion_mask": [0, 0, 1, 1]}, "ab[cd]"),
        ({"input_ids": list(b"abcd"), "assistant_masks": [0, 1, 1, 0], "loss_mask": [1, 1, 0, 1]}, "a[b]"),
        ({"input_ids": list(b"_abc_"), "attention_mask": [0, 1, 1, 1, 0], "loss_weights": [1.0, 1, 0, 1, 1]}, "ab[c]"),
        ({"input_ids": list(b"ab__"), "attention_mask": [1, 1, 0, 0]}, "a[b<|end|>]"),
        ({"text": "abc", "input_ids": list(b"abc"), "labels": [-100, -100, 99]}, "ab[c]"),
        ({"text": "user: hi", **chat("hi", "yo")}, ONE_TURN),
        ({"text": "2+2=4", "prompt": "2+2=", "completion": "4"}, "2+2=[4<|end|>]"),
        ({"text": "abc", "prompt": "Write abc."}, "a[bc<|end|>]"),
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


@pytest.mark.parametrize(
    "row",
    [
        {"text": "<|turn|>ab<|end|>"},
        {"text": "ab"},
        {"text": "<|turn|>ab"},
        {"input_ids": [257, 97, 98, 256]},
        {"prompt": "<|turn|>", "completion": "ab<|end|>"},
    ],
)
def test_a_text_gets_one_first_and_one_last_token(row):
    assert marked([row], write_model(adds_first=True)) == ["<|turn|>[ab<|end|>]"]


def test_cutting_over_one_example_in_a_hundred_has_to_be_asked_for(capsys):
    short, long, longer = ({"prompt": "a" * size, "completion": "bbb"} for size in (1, 4, 9))
    write_model()
    assert marked([short, long, longer], context=5, truncate=True) == ["a[bbb<|end|>]", "aaaa[bb]"]
    with pytest.raises(
        elf.ConfigError, match=r"2 of 3 .*rows\.jsonl:2\. That leaves 1 with no.*of 12 .*task\.truncate"
    ):
        marked([short, long, longer], context=5)
    with pytest.warns(elf.ElfWarning, match="1 of 100 examples are longer"):
        assert len(marked([short] * 99 + [long], context=5)) == 100
    with warnings.catch_warnings(action="always"):
        assert command("prepare", config(rows=[long], task={"context": 5})) == 0
    assert "the cache is ready, but a run with this config would be refused" in capsys.readouterr().err


def test_examples_with_nothing_to_train_on_are_counted():
    with pytest.warns(elf.ElfWarning, match=r"1 of 2 examples have no token to train on.*rows\.jsonl:2"):
        assert marked([chat("hi", "yo"), {"input_ids": [1], "labels": [-100]}], write_model()) == [ONE_TURN]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": "hi"}, "which is not JSON"),
        ({"messages": ["hi"]}, "must be a list"),
        ({"messages": [{"from": "human", "value": "hi"}]}, "Each needs a `role` and a `content`"),
        ({"messages": [USER, {"role": "assistant", "content": 3}]}, "is 3, and must be text"),
        ({"messages": [USER, {"role": "Assistant", "content": "a"}]}, "the role 'Assistant'. Write 'assistant'"),
        ({"messages": [{"role": " user ", "content": "a"}, ASSISTANT]}, "the role ' user '. Write 'user'"),
        ({"prompt": "a", "completion": [ASSISTANT]}, "Both must be text, or both lists"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "Do not shift them"),
        ({"input_ids": [1, 2, 3], "loss_weights": [0, 0.5, 1]}, "a 0 or a 1 for each of its 3 ids"),
        ({"input_ids": [1, 2, 3], "completion_mask": [0, 1]}, "a 0 or a 1 for each of its 3 ids"),
        ({"text": "abc", "loss_mask": [0, 1, 1]}, "'loss_mask', and no `input_ids`"),
        ({"messages": [USER, {"role": "gpt", "content": "a"}]}, "the role 'gpt', and no reply"),
        ({"messages": [USER, ASSISTANT | {"weight": 0.5}]}, "must be 0 or 1"),
        ({**chat("hi", "yo"), "tools": "lamp"}, "its tools are the text 'lamp', which is not JSON"),
        ({**chat("hi", "yo"), "chat_template_kwargs": {"messages": []}}, "the template's own variables"),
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
        ("{{ messages[0].content }}", "leaves out the content of message 2"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.pop() }}", "SecurityError"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_an_error(template, message):
    with pytest.raises(elf.ConfigError, match=message):
        marked([chat("hi", "yo")], write_model(template=template))


@pytest.mark.parametrize("packing", ["windows", "stream"])
@pytest.mark.parametrize("row", [chat("hi", "yo"), {"input_ids": [1, 2], "completion_mask": [0, 1]}])
def test_another_packing_is_refused_for_a_row_that_keeps_tokens_out(packing, row):
    task = LanguageModel(pretrained=write_model(), packing=packing, context=8)
    with pytest.raises(elf.ConfigError, match=r"rows\.jsonl:2 keeps some tokens out.*Set it to documents"):
        inputs(write("rows.jsonl", [{"text": "plain"}, row]), task)


def test_a_prompt_is_read_whole_or_refused():
    short, whole = (LanguageModel(pretrained=model, context=n) for model in [write_model()] for n in (8, 128))
    variables = whole.init(jax.random.key(0), {})

    def sample(task, prompt):
        return task.sample(variables, jax.random.key(0), num_samples=1, prompt=prompt, length=8, temperature=0)

    assert sample(short, "a long question " * 4) == sample(whole, "a long question " * 4)
    with pytest.raises(elf.ConfigError, match="the model reads at most 128"):
        sample(short, "a" * 120)
    with pytest.raises(elf.ConfigError, match="must be one text"):
        sample(short, ["a", "b"])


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
