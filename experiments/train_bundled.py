"""Rebuild the bundled MNIST nets and digits from an .npz of uint8 x_train, x_test (NHWC), y_train and y_test."""

import argparse

import numpy as np
from flax import nnx

from cw_jax import zoo
from cw_jax.zoo import store


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="MNIST in its official order")
    data = np.load(parser.parse_args().data)
    untrained, x, labels = zoo.PaperNet(rngs=nnx.Rngs(0)), data["x_train"], data["y_train"]
    nets = {"mnist": zoo.train(untrained, x, labels), "mnist-distilled": zoo.distill(untrained, x, labels, 100.0)}
    for name, net in nets.items():
        print(f"{name}: test accuracy {zoo.accuracy(net, data['x_test'], data['y_test']):.2%}")
        zoo.save(store.BUNDLED / f"{name}.npz", net)
    np.savez_compressed(
        store.BUNDLED / "digits.npz",
        format_version=store.FORMAT_VERSION,
        x=data["x_test"][:1000],
        labels=data["y_test"][:1000],
    )


if __name__ == "__main__":
    main()
