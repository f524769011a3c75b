"""SGD against averaged SGD, epoch by epoch, with the log loss and the hinge.

The talk's protocol averages from the second epoch. The third curve is this library's `asgd`, which
averages from the start. Each curve is one run. `--data` picks one of the sets of `tasks`.
"""

import numpy as np

import onepass_jax as op
from experiments.report import Claim, Report, draw, legend, main, panels
from experiments.talks import tasks

METHODS = {
    "SGD": {"method": "sgd", "protocol": "bottou"},
    "averaged from epoch 2": {"method": "asgd", "protocol": "bottou"},
    "averaged from the start": {"method": "asgd"},
}
MEASURES = ["training cost", "training loss", "test cost", "test loss", "test error (%)"]


def curves(task, **options):
    """Two fits take the same path, and measure its loss on one set each."""
    train = op.fit(task.X, task.y, test=(task.X, task.y), track_cost=True, **options).history
    test = op.fit(task.X, task.y, test=task.test, **options).history
    cost, loss = np.transpose([(line.cost, line.test_loss) for line in train])
    test_loss, error = np.transpose([(line.test_loss, line.test_error) for line in test])
    columns = cost, loss, test_loss + cost - loss, test_loss, 100 * error
    return dict(zip(MEASURES, columns, strict=True))


def run(quick: bool, data: str = "rcv1_sample") -> Report:
    task, epochs = tasks.load(data), np.arange(1, 6 if quick else 13)
    figure, axes = panels(len(MEASURES), 2)
    figure.set_size_inches(15, 5.6)
    figure.suptitle(task.title)
    claims, numbers = {}, {}
    for row, (loss, l2) in enumerate(tasks.PENALTIES[data].items()):
        found = numbers[loss] = {
            name: curves(task, loss=loss, l2=l2, epochs=len(epochs), **options)
            for name, options in METHODS.items()
        }
        for ax, measure in zip(axes[row * len(MEASURES) :], MEASURES, strict=False):
            for name in METHODS:
                draw(ax, epochs, found[name][measure], label=name)
            ax.set(xlabel="epoch", ylabel=measure, title=f"{loss} loss, λ = {l2:g}")
            ax.xaxis.get_major_locator().set_params(integer=True)
        plain, late, early = (found[name] for name in METHODS)
        means = {m: (late[m][1:5].mean(), plain[m][1:5].mean()) for m in MEASURES}
        claims[f"{loss}: fewer epochs"] = Claim(
            f"With the {loss} loss, averaging has the lower test loss in epochs 2 to 5.",
            bool(np.less(*means["test loss"])),
            "; ".join(f"{m} {a:.4g} against {b:.4g}" for m, (a, b) in means.items()),
        )
        first, last = early["test loss"][[0, -1]]
        claims[f"{loss}: one pass"] = Claim(
            f"With the {loss} loss, one averaged pass is within 1% of the final test loss.",
            bool(first < 1.01 * last),
            f"{first:.4f} against {last:.4f}; test error {early['test error (%)'][0]:.2f}% against "
            f"{early['test error (%)'][-1]:.2f}%",
        )
    legend(axes[0])
    return Report(figure, claims, numbers)


if __name__ == "__main__":
    main(run, __file__, data="rcv1_sample")
