import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import elf

top_k = jax.jit(elf.metrics.top_k, static_argnums=2)


@given(
    arrays("int32", (6, 4), elements=st.integers(0, 2)),
    arrays("int32", 6, elements=st.integers(0, 3)),
    st.integers(1, 6),
)
def test_top_k_agrees_with_a_stable_sort_for_every_form_of_label(logits, labels, k):
    expected = (np.argsort(-logits, kind="stable")[:, :k] == labels[:, None]).any(1).tolist()
    for form in (labels, labels[:, None], 0.1 + 0.6 * np.eye(4)[labels]):
        assert top_k(logits.astype(np.float32), form, k).tolist() == expected


def test_nan_logits_and_labels_outside_the_classes_are_wrong():
    logits = np.array([[np.nan, np.nan], [1, np.nan], [1, 0], [-np.inf, -np.inf]])
    assert elf.metrics.top_k(logits, np.array([0, 0, 2, 0]), 1).tolist() == [0, 0, 0, 1]


def test_labels_of_another_shape_are_refused():
    with pytest.raises(elf.ConfigError, match=r"logits \(4, 3\) and labels \(3,\)"):
        elf.metrics.top_k(np.zeros((4, 3)), np.zeros(3), 1)


@pytest.mark.reference
def test_top_k_matches_the_reference(reference):
    for case in reference("optim/accuracy.json")["cases"]:
        logits, labels = np.array(case["logits"]), np.array(case["labels"])
        found = [100 * np.asarray(top_k(logits, labels, k)).mean() for k in case["k"]]
        assert found[-1] == 100 if "error" in case else found == pytest.approx(case["percent"], abs=1e-4)
