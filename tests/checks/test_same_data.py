"""`rerail.assert_same_data`."""

import numpy as np
import pytest
import tensorflow as tf

import rerail
from tests.wording import says

X, Y = np.arange(20.0).reshape(10, 2), np.arange(10)
slices = tf.data.Dataset.from_tensor_slices


def test_the_same_rows_pass_in_any_order_and_structure():
    rerail.assert_same_data(slices((X, Y)).shuffle(10).batch(3), X, Y)
    words = {"text": np.array(list("abcdefghij")), "size": X}
    rerail.assert_same_data(slices((words, Y, X[:, 0])).batch(4), words, Y, X[:, 0], ordered=True)


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        (lambda: slices(X).batch(3), "yields x ... arrays are x, y"),
        (lambda: slices((X, Y.astype("int32"))).batch(3), "y is int32 ... int64"),
        (lambda: slices((X, Y[:, None])).batch(3), "y has the shape (None, 1)"),
        (lambda: slices((X, Y)), "x has the shape (2,)"),
        (lambda: slices((X, np.roll(Y, 1))).batch(3), "row 0 ... y 9, not 0"),
        (lambda: slices((X / 255, Y)).batch(3), "row 0 ... not in the arrays"),
        (lambda: slices((X, Y)).batch(3, drop_remainder=True), "9 rows ... 10 ... lacks row 9"),
        (lambda: slices((X, Y)).take(4).repeat().batch(3), "row 4 ... repeats row 0"),
        (lambda: slices((X, Y)).repeat().batch(3), "more than the arrays' 10 rows"),
    ],
)
def test_the_first_difference_is_named(dataset, words):
    with pytest.raises(AssertionError) as raised:
        rerail.assert_same_data(dataset(), X, Y)
    assert says(str(raised.value), words)


def test_the_order_counts_when_asked():
    with pytest.raises(AssertionError, match=r"row 0 .* x \[18\. 19\.\], not \[0\. 1\.\]"):
        rerail.assert_same_data(slices((X[::-1], Y[::-1])).batch(3), X, Y, ordered=True)
