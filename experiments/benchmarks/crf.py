"""The CRF on CoNLL-2000: its speed beside python-crfsuite, and the accuracy of each method.

Usage: python -m experiments.benchmarks.crf [speed] [jax] [held-out] [one-pass] [epochs] [batch]
The default is the first two, which measure speed.
"""

import json
import sys

import numpy as np

from experiments.benchmarks.harness import Figure, data_folder, measure_process, report
from onepass_jax import crf

EPOCHS = 10


def files():
    return [data_folder() / "conll2000" / f"{name}.txt.gz" for name in ("train", "test")]


def epoch_seconds(model):
    """The median time of an epoch, leaving out the first, which searches and compiles."""
    return np.median(np.diff([record.seconds for record in model.history]))


def speed():
    train, test = files()
    ours = [sys.executable, "-m", "onepass_jax", "crf", "fit"]
    measure_process([*ours, test, "--test", test, "--epochs", "2"])  # fills Numba's cache
    peer = measure_process(
        [sys.executable, "-m", "experiments.benchmarks.crf_peer", train, test, str(EPOCHS)]
    )
    theirs = json.loads(peer.stdout)
    yield Figure("CRFsuite: whole script", peer.seconds, "s")
    yield Figure("CRFsuite: peak memory", peer.peak_mib, "MiB")
    for method in ("auto", "asgd"):
        options = ["--test", test, "--method", method, "--epochs", str(EPOCHS), "--json"]
        usage = measure_process([*ours, train, *options])
        assert json.loads(usage.stdout)["parameters"] == theirs["parameters"]
        yield Figure(f"{method}: whole command", usage.seconds, "s")
        yield Figure(f"{method}: speed-up", peer.seconds / usage.seconds, at_least=2)
        yield Figure(f"{method}: peak memory", usage.peak_mib, "MiB", at_most=1024)
    yield Figure("CRFsuite: an epoch of l2sgd", theirs["epoch_seconds"], "s")
    for method in ("sgd", "asgd"):
        seconds = epoch_seconds(crf.fit(train, method=method, epochs=4))
        yield Figure(f"{method}: an epoch", seconds, "s")
        yield Figure(
            f"{method}: speed-up of an epoch", theirs["epoch_seconds"] / seconds, at_least=2
        )
    yield Figure("auto: its first epoch", crf.fit(train).history[0].seconds, "s")


def jax():
    model = crf.fit(files()[0], method="asgd", epochs=2, eta0=0.1, engine="jax")
    yield Figure("asgd on JAX: an epoch", epoch_seconds(model), "s")


def describe(name, record):
    print(f"{name}: cost {record.cost:,.1f}, test loss {record.test_loss:.3f}, ", end="")
    print(f"F1 {record.test_f1:.2f}, {record.seconds:.1f} s", flush=True)


def compare_one_pass(runs):
    """Each method's F1 after one pass, over runs of (training sentences, test sentences, seed)."""
    for method in ("auto", "asgd", "sgd"):
        models = (crf.fit(train, method=method, seed=seed, test=test) for train, test, seed in runs)
        scores = np.array([model.history[0].test_f1 for model in models])
        print(f"{method}: mean F1 {scores.mean():.2f} of {scores.round(2)}", flush=True)


def held_out():
    """On the fifths of the training file by which the one-pass rule was chosen."""
    train = crf.read_columns(files()[0])
    fifth = np.arange(len(train)) * 5 // len(train)
    compare_one_pass([(train[fifth != k], train[fifth == k], 0) for k in (0, 2, 4)])


def one_pass():
    train, test = map(crf.read_columns, files())
    compare_one_pass([(train, test, seed) for seed in range(5)])


def epochs():
    train, test = map(crf.read_columns, files())
    for method, count in [("auto", 10), ("asgd", 10), ("sgd", 50)]:
        model = crf.fit(train, method=method, epochs=count, test=test)
        describe(f"{method}, {count} epochs", model.history[-1])


def batch():
    train, test = files()
    model = crf.fit(train, method="batch")
    last, evaluation = model.history[-1], model.evaluate(test)
    last = last._replace(test_loss=evaluation.loss, test_f1=evaluation.f1)
    describe(f"L-BFGS, {last.epoch} iterations", last)


PARTS = {
    "speed": lambda: report(speed()),
    "jax": lambda: report(jax()),
    "held-out": held_out,
    "one-pass": one_pass,
    "epochs": epochs,
    "batch": batch,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        raise SystemExit(f"Unknown part {unknown}.\n{__doc__}")
    if not sys.argv[1:]:
        report(figure for part in (speed, jax) for figure in part())
    for part in sys.argv[1:]:
        PARTS[part]()
