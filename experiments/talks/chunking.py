"""The CRF on CoNLL-2000: SGD against averaged SGD by epoch, and both beside L-BFGS.

L-BFGS takes minutes to converge; --iterations stops it sooner.

The seconds include the feature extraction and the search for a gain. SGD runs for 50 epochs and
averaged SGD for 10, as in the talk. There, SGD took 568 s to a cost of 9,098, averaged SGD 135 s to
9,325, and L-BFGS 4,335 s to 9,042. Averaging from the start comes nearer to that 9,325.
"""

import numpy as np

import onepass_jax as op
from experiments.report import THEORY, Claim, Report, draw, legend, main, panels, timed

MEASURES = {
    "cost": "training cost",
    "train_loss": "training loss, a sentence",
    "test_cost": "test cost",
    "test_loss": "test loss, a sentence",
    "test_f1": "test F1 (%)",
}
# Seconds, primal cost and test F1, from the second talk.
PUBLISHED = {"L-BFGS": (4335, 9042, 93.74), "SGD": (568, 9098, 93.75), "ASGD": (135, 9325, 93.79)}


def run(quick: bool, iterations: int = 1000) -> Report:
    train, test = (
        op.crf.read_columns(op.data.fetch("conll2000", split=split)) for split in ("train", "test")
    )
    if quick:
        train, test = train[:300], test[:300]
    op.crf.fit(train[:50], method="asgd", test=test[:50])  # loads the kernels
    options = {
        "SGD": {"method": "sgd", "epochs": 50},
        "ASGD": {"method": "asgd", "epochs": 10, "average_start": len(train)},
        "L-BFGS": {"method": "batch", "epochs": iterations},
    }
    curves, table = {}, {}
    print("method, epochs, CPU seconds, cost, test F1" + ("" if quick else "; and Bottou's"))
    for name, option in options.items():
        model, seconds = timed(op.crf.fit, train, **option)
        last, scores = model.history[-1], model.evaluate(test)
        table[name] = {"epochs": last.epoch, "seconds": seconds, "cost": last.cost, "f1": scores.f1}
        published = "" if quick else "{:10,} s{:7,}{:7.2f}".format(*PUBLISHED[name])
        print(
            "    {:7}{:4}{:7.1f} s{:7,.0f}{:7.2f}".format(name, *table[name].values()) + published
        )
        if name != "L-BFGS":  # a second run, so that measuring stays off the clock
            option |= {"epochs": 10, "eta0": model.eta0, "test": test, "track_cost": True}
            history = op.crf.fit(train, **option).history
            curves[name] = {key: [getattr(line, key) for line in history] for key in MEASURES}
    optimum = [last.cost, last.train_loss, scores.cost, scores.loss, scores.f1]

    figure, axes = panels(len(MEASURES))
    figure.set_size_inches(15, 3.1)
    figure.suptitle(f"CoNLL-2000, {len(train):,} training sentences")
    for ax, (key, label), best in zip(axes, MEASURES.items(), optimum, strict=True):
        for name, curve in curves.items():
            draw(ax, range(1, 11), curve[key], label=name)
        ax.axhline(best, color="black", **THEORY)
        ax.set(xlabel="epoch", ylabel=label)
    legend(axes[0], f"L-BFGS, {table['L-BFGS']['epochs']} iterations")

    def compared(key, spec):
        return ", ".join(f"{name} {row[key]:{spec}}" for name, row in table.items())

    plain, averaged = (np.mean(curves[name]["test_loss"][1:5]) for name in ("SGD", "ASGD"))
    seconds = [table[name]["seconds"] for name in ("ASGD", "SGD", "L-BFGS")]
    noise = np.sqrt(scores.f1 * (100 - scores.f1) / (12 * len(test)))  # 12 chunks a sentence
    claims = {
        "fewer epochs": Claim(
            "Averaging needs fewer epochs.",
            bool(averaged < plain),
            f"mean test loss over epochs 2 to 5: {averaged:.3f} against {plain:.3f}",
        ),
        "F1": Claim(
            "All three reach the same F1.",
            bool(np.ptp([row["f1"] for row in table.values()]) < 3 * noise),
            compared("f1", ".2f"),
        ),
        "cost": Claim(
            "SGD's cost is at most 1% above that of L-BFGS.",
            table["SGD"]["cost"] < 1.01 * table["L-BFGS"]["cost"],
            compared("cost", ",.0f"),
        ),
        "time": Claim(
            "Averaged SGD is the fastest, and L-BFGS the slowest.",
            seconds == sorted(seconds),
            "CPU seconds: " + compared("seconds", ".0f"),
        ),
    }
    return Report(figure, claims, {"table": table, "curves": curves})


if __name__ == "__main__":
    main(run, __file__, iterations=1000)
