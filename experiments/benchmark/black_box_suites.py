"""`cw.attacks.minimal` on black boxes: against peers that get twice the queries, and against enumerated minima."""

import jax
import numpy as np
from sklearn.ensemble import RandomForestClassifier

import cw_jax as cw
from experiments.benchmark import black_box_peers as peers
from experiments.benchmark.measure import OPTIONS
from experiments.benchmark.stumps import Stumps

INPUTS = {"mnist_smallcnn_regular": 6, "mnist_wk17a": 8, "cifar_cnn_a_adv": 4}
FOREST_INPUTS, STUMP_INPUTS = 8, 32
QUERIES, STUMP_QUERIES = 1000, 5000


def black_box(bench):
    for subject in bench.subjects(**INPUTS):
        yield from compare(subject.name, _on_host(subject.flax), subject.x, subject.labels, bench.norms)
    yield from compare("forest", *forest(max(1, round(FOREST_INPUTS * bench.scale))), bench.norms)


def stumps(bench):
    for features, count in ((10, 50), (30, 150)):
        model = Stumps.random(100 + features, features, count)
        x = np.random.default_rng(0).random((max(1, round(STUMP_INPUTS * bench.scale)), features), np.float32)
        for norm in bench.norms:
            least, row = np.array([model.minimum(point, norm) for point in x]), {}
            for predict in (model.scores, model.labels):
                attack = cw.attacks.minimal(norm, passes=STUMP_QUERIES)
                excess = cw.run(attack, cw.models.black_box(predict), x, **OPTIONS).distance / least - 1
                row[f"{predict.__name__}: mean excess"] = f"{excess.mean():.1%}"
                row[f"{predict.__name__}: within 10%"] = f"{np.mean(excess <= 0.1):.0%}"
            yield {"features": features, "stumps": count, "norm": norm} | row


def compare(name, scores, x, labels, norms, queries=QUERIES):
    def ours(predict, norm):
        attack = cw.attacks.minimal(norm, passes=queries)
        result = cw.run(attack, cw.models.black_box(predict, classes=10), x, labels, **OPTIONS)
        if np.any((scores(result.x).argmax(1) == labels) & result.success):
            raise AssertionError("A reported success does not hold.")
        return result.distance

    def oracles(norm):
        return (peers.Oracle(scores, point, label, norm, 2 * queries) for point, label in zip(x, labels, strict=True))

    def row(feedback, norm, peer, distance, level):
        cells = {"model": name, "feedback": feedback, "norm": norm, "peer": peer}
        return cells | {"our median": np.median(distance), "we are closer or level": f"{np.sum(level)} of {len(x)}"}

    def square_fails(norm, radii):
        pairs = zip(oracles(norm), radii, strict=True)
        return np.isinf([peers.closest(peers.square, oracle, radius=radius) for oracle, radius in pairs])

    for norm in norms:
        if norm in ("l2", "linf"):
            distance = ours(scores, norm)
            yield row("scores", norm, "Square", distance, square_fails(norm, distance))
        if norm == "linf":
            yield row("scores", norm, "Square, 5% closer", distance, square_fails(norm, 0.95 * distance))
        distance = ours(lambda batch: scores(batch).argmax(1), norm)
        for title, peer in peers.WITH_LABELS[norm].items():
            theirs = [peers.closest(peer, oracle) for oracle in oracles(norm)]
            yield row("labels", norm, title, distance, distance <= theirs) | {"its median": np.median(theirs)}


def forest(count):
    """Trained on the first 600 bundled digits. Returns its probabilities, and later digits that it gets right."""
    x, labels = cw.zoo.digits()
    trees = RandomForestClassifier(50, random_state=0).fit(x[:600].reshape(600, -1), labels[:600]).estimators_

    def probabilities(batch):
        # The same as `predict_proba`, whose checks would take most of the time of peers that query one point.
        rows = np.ascontiguousarray(batch, np.float32).reshape(len(batch), -1)
        return sum(tree.tree_.predict(rows) for tree in trees) / len(trees)

    ranked = np.sort(scores := probabilities(x[600:]))
    rows = 600 + np.flatnonzero((scores.argmax(1) == labels[600:]) & (ranked[:, -1] > ranked[:, -2]))[:count]
    return probabilities, x[rows], labels[rows]


def _on_host(net):
    compiled = jax.jit(lambda x: net(x))
    return lambda x: np.asarray(compiled(x))


SUITES = {"black_box": black_box, "stumps": stumps}
