import numpy as np
import pytest
import scipy.special

import onepass_jax as op


@pytest.fixture
def predict(onepass, tmp_path):
    """Fit to the first text, and predict the second."""

    def run(train, rows, fit=(), flags=()):
        (tmp_path / "train").write_text(train, "utf-8")
        (tmp_path / "rows").write_text(rows, "utf-8")
        model = tmp_path / "model"
        assert not onepass(
            "fit", tmp_path / "train", "--method=batch", "--model", model, *fit
        ).status
        return onepass("predict", model, tmp_path / "rows", *flags)

    return run


PETS = "weight,coat,Barks\n4,tabby,No\n5,plain,No\n30,plain,Yes\n22,spotted,Yes\n"


def test_labels_come_back_as_they_were_written(predict):
    assert predict(PETS, "coat;weight\nplain;28,5\ntabby;3\n").stdout == "Yes\nNo\n"
    assert predict("1.0 1:1\n2.0 2:1\n", "2:1\n1:1\n").stdout == "2\n1\n"


def test_every_row_gets_a_line(predict):
    train = "x,kind,y\n0,a,1\n2,a,5\n4,a,9\n2,b,15\n"  # y = 1 + 2x + 10·[b]
    rows = "y,kind,x\n,b,1\n?,b,\n,,3\n7,new,0\n,,\n"
    status, stdout, stderr = predict(train, rows, ["--loss=squared", "--l2=0", "--scale=standard"])
    assert status == 0
    np.testing.assert_allclose(np.array(stdout.split(), float), [13, 15, 7, 3.5], atol=1e-6)
    assert "filled missing cells in 2 of 4 rows" in stderr
    assert "skipped 1 empty rows" in stderr
    assert "training did not have (1 in 'kind')" in stderr


def test_a_row_of_empty_cells_does_not_shift_the_later_predictions(predict):
    train = "x,kind,y\n0,a,1\n2,a,5\n4,a,9\n2,b,15\n"  # y = 1 + 2x + 10·[b]
    rows = 'x,kind\n1,b\n,\n"", \n3,a\n'
    stdout = predict(train, rows, ["--loss=squared", "--l2=0"]).stdout
    np.testing.assert_allclose(np.array(stdout.split(), float), [13, 5, 5, 7], atol=1e-6)


def test_the_index_base_is_the_training_files(predict):
    train = "-1 0:1\n+1 1:1\n-1 2:1\n"
    assert predict(train, "0 1:1\n0 2:1 50:9\n").stdout == "1\n-1\n"


def test_probabilities_and_scores(predict):
    scores = np.loadtxt(predict(PETS, PETS, flags=["--scores"]).stdout.splitlines())
    shares = np.loadtxt(predict(PETS, PETS, flags=["--probabilities"]).stdout.splitlines())
    assert np.sign(scores).tolist() == [-1, -1, 1, 1]
    np.testing.assert_allclose(shares, scipy.special.expit(np.outer(scores, [-1, 1])))


def test_a_model_fitted_to_arrays(onepass, tmp_path):
    op.fit([[0, 1], [1, 0]], ["a", "b"], method="batch").save(tmp_path / "model")
    (tmp_path / "rows").write_text("5,0\n0,5\n")
    assert onepass("predict", tmp_path / "model", tmp_path / "rows").stdout == "b\na\n"


def test_bad_input(predict, onepass, tmp_path):
    status, stdout, stderr = predict(PETS, "weight,colour\n3,red\n")
    assert (status, stdout) == (2, "")
    assert "no column 'coat'" in stderr
    status, _, stderr = onepass("predict", tmp_path / "train", tmp_path / "rows")
    assert status == 2
    assert "is not a linear model" in stderr


HEADLESS = "10,Lyon,1\n20,Paris,2\n40,Lyon,4\n30,Rome,3\n"  # y = x/10
EXACT = ["--loss=squared", "--l2=0"]


@pytest.mark.parametrize(
    ("train", "rows", "flags", "expected"),
    [
        (HEADLESS, "?,Lyon\n10,Paris\n50,Paris\n", [], [2.5, 1, 5]),
        ("x,k,y\n" + HEADLESS, "?,Lyon\n10,Paris\n50,Paris\n", [], [2.5, 1, 5]),
        ("a,p,1\nb,p,2\na,q,3\nb,q,4\n", "a,q\nb,p\nb,p\n", [], [3, 2, 2]),
        (HEADLESS.replace("0,", "0,1,1,"), ",,,Rome\n10,1,1,Lyon\n", [], [2.5, 1]),
        (HEADLESS.replace("0,", "0,1,1,"), ",,,Rome\n10,1,1,Lyon\n", ["--no-header"], [2.5, 1]),
        ("k,m,y\na,p,1\nb,p,2\na,q,3\nb,q,4\n", "a,q\nb,p\n", [], [3, 2]),
        ("x,y\n1,1\n3,3\n", "x\n1\n\n3\n\n", [], [1, 2, 3]),
        ("x,y\n1,1\n3,3\n", 'x\r\r\n1\r\r\n""\r\r\n3\r\r\n', [], [1, 2, 3]),
        ("1,1\n3,3\n", "\n1\n3", [], [2, 1, 3]),
    ],
)
def test_no_row_is_taken_for_a_header_or_a_blank(predict, train, rows, flags, expected):
    fit = ["--loss=squared", "--l2=1e-9", *["--no-header"] * train.startswith("a,p")]
    found = predict(train, rows, fit, flags).stdout.splitlines()
    np.testing.assert_allclose(np.array(found, float), expected, atol=1e-5)


def test_words_where_a_model_with_no_header_expects_numbers(predict):
    status, stdout, stderr = predict(HEADLESS, "area,city\n10,Paris\n", EXACT)
    assert (status, len(stdout.split()), "taken for a header" in stderr) == (0, 1, True)
    status, _, stderr = predict(HEADLESS, "ten,Lyon\n10,Paris\n50,Paris\n", EXACT)
    assert (status, "line 1: 'ten'" in stderr) == (2, True)
