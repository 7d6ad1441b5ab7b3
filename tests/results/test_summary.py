from dataclasses import replace

import numpy as np

import lsqfront as lf

WEIGHTS = [0, 1 / 3, 1, 3, np.inf]


def ridge(local):
    """Here sqrt(fit) = λ / (1 + λ) and sqrt(size) = 1 / (1 + λ)."""
    problem = lf.Problem({"fit": lf.Term(np.eye(2), [0.6, 0.8]), "size": lf.Term(np.eye(2))})
    return local.sweep(problem, "size", WEIGHTS).front()


def test_it_says_what_the_knee_gives_up_and_gains(local):
    front = ridge(local)
    text = front.summary()
    assert "the fit cost goes from 0 to 1 and the size cost from 1 to 0" in text
    assert "weight 1: it gives up 25% of the range of the fit cost, and gains 75%" in text
    assert "misses the data by 0.354" in text
    assert front.knee_reason in text


def test_a_weak_trade_off_is_not_called_little_to_decide(local):
    y = np.linspace(0, 3, 300) ** 2 % 3 + np.random.default_rng(0).normal(0, 0.1, 300)
    front = local.sweep(lf.models.smooth(y), "smooth", np.logspace(-3, 7, 31)).front()
    assert front.strength == "weak"
    assert "weak" not in front.summary()
    assert "goes on changing" in front.summary()
    assert "lf.Auto()" in front.summary()


def test_each_message_of_a_solved_point_is_repeated_once(local):
    front = ridge(local)
    texts = ["Left out.", "Withheld.", "Withheld.", ""]
    points = [replace(p, message=text) for p, text in zip(front.points, texts, strict=False)]
    failed = replace(front.points[-1], status=lf.Status.INACCURATE, message="Stalled.")
    text = replace(front, points=(*points, failed)).summary()
    assert [text.count(part) for part in ("Left out.", "Withheld.", "Stalled.")] == [1, 1, 0]
    assert "1 is not solved" in text
