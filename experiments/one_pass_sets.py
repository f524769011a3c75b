"""The real data sets on which linear models are judged, split and prepared in one fixed way."""

import gzip
import lzma
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import load_svmlight_file
from sklearn.preprocessing import normalize


class Task(NamedTuple):
    X: Any
    y: np.ndarray
    X_test: Any
    y_test: np.ndarray
    loss: str
    l2: float


def _split(X: Any, y: np.ndarray) -> tuple[Any, np.ndarray, Any, np.ndarray]:
    order = np.random.RandomState(0).permutation(len(y))
    train, test = np.split(order, [len(y) - len(y) // 5])
    return X[train], y[train], X[test], y[test]


def _libsvm(path: Path, features: int) -> tuple[Any, np.ndarray]:
    if path.suffix != ".xz":
        return load_svmlight_file(path, n_features=features)
    with lzma.open(path) as file:
        return load_svmlight_file(file, n_features=features)


def _signs(positive: np.ndarray) -> np.ndarray:
    return np.where(positive, 1.0, -1.0)


def _mnist(folder: Path, part: str, binary: bool) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, offset: int) -> np.ndarray:
        data = gzip.decompress((folder / f"mnist/{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=offset)

    X, y = read("images-idx3", 16).reshape(-1, 784).astype(float), read("labels-idx1", 8)
    return normalize(X, copy=False), _signs(y >= 5) if binary else y


def _table(folder: Path, name: str) -> tuple[pd.DataFrame, pd.Series]:
    if name == "california_housing":
        table = pd.read_csv(folder / name / "housing.csv.gz")
        unused = ["median_house_value", "total_bedrooms", "ocean_proximity"]
        return table.drop(columns=unused), table["median_house_value"] / 1e5
    table = pd.read_csv(folder / name / f"{name}.csv.gz")
    if name == "randhie":
        return table.drop(columns="mdvis"), table["mdvis"]
    inputs = table.drop(columns="price").assign(carat=np.log(table["carat"]))
    return pd.get_dummies(inputs, drop_first=True), np.log(table["price"])


def load(folder: Path, name: str) -> Task:
    """A set by its folder's name, followed if wanted by ", unscaled" or ", all classes"."""
    name, _, variant = name.partition(", ")
    if name == "rcv1_sample":
        train, test = (_libsvm(folder / name / f"{p}.svm.bz2", 47_236) for p in ("train", "test"))
        return Task(*train, *test, "log", 1e-5)
    if name == "a9a":
        train, test = (_libsvm(folder / name / f"{p}.bz2", 123) for p in ("a9a", "a9a.t"))
        return Task(*train, *test, "log", 1e-4)
    if name == "mnist":
        train, test = (_mnist(folder, part, binary=not variant) for part in ("train", "t10k"))
        return Task(*train, *test, "log", 1e-6)
    if name == "news20":
        X, y = _libsvm(folder / "news20/news20.bz2", 62_061)
        return Task(*_split(normalize(X.log1p()), y if variant else _signs(y <= 10)), "log", 1e-5)
    if name == "skin_nonskin":
        X, y = _libsvm(folder / name / f"{name}.xz", 3)
        return Task(*_split(X.toarray() / (1 if variant else 255), _signs(y == 1)), "log", 1e-6)
    if name in ("w8a", "ijcnn1", "mushrooms"):
        features, l2 = {"w8a": (300, 1e-4), "ijcnn1": (22, 1e-5), "mushrooms": (112, 1e-4)}[name]
        X, y = _libsvm(folder / name / f"{name}.bz2", features)
        return Task(*_split(X, _signs(y == 1)), "log", l2)
    inputs, target = _table(folder, name)
    X, y, X_test, y_test = _split(inputs.to_numpy(float), target.to_numpy(float))
    if not variant:
        X, X_test = ((part - X.mean(0)) / X.std(0) for part in (X, X_test))
    return Task(X, y, X_test, y_test, "poisson" if name == "randhie" else "squared", 1e-4)
