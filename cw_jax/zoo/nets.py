"""The classifier of Carlini and Wagner's Table I."""

import jax
from flax import nnx

CLASSES = 10


class PaperNet(nnx.Module):
    """Two blocks of (convolution, convolution, max pool), then three dense layers. The defaults give the MNIST net.

    Args:
        side: The height and width of the images.
        channels: 1 for grey images, or 3 for colour.
        filters: In each convolution of the first block. The second has twice as many.
        hidden: The width of the first two dense layers.
        rngs: For the initial weights.

    Example:
        >>> from flax import nnx
        >>> cw.zoo.PaperNet(filters=2, hidden=8, rngs=nnx.Rngs(0)).conv4.kernel.shape
        (3, 3, 4, 4)
    """

    def __init__(
        self, side: int = 28, channels: int = 1, filters: int = 32, hidden: int = 200, *, rngs: nnx.Rngs
    ) -> None:
        pooled_side = ((side - 4) // 2 - 4) // 2
        self.conv1 = nnx.Conv(channels, filters, (3, 3), padding="VALID", rngs=rngs)
        self.conv2 = nnx.Conv(filters, filters, (3, 3), padding="VALID", rngs=rngs)
        self.conv3 = nnx.Conv(filters, 2 * filters, (3, 3), padding="VALID", rngs=rngs)
        self.conv4 = nnx.Conv(2 * filters, 2 * filters, (3, 3), padding="VALID", rngs=rngs)
        self.dense1 = nnx.Linear(pooled_side**2 * 2 * filters, hidden, rngs=rngs)
        self.dense2 = nnx.Linear(hidden, hidden, rngs=rngs)
        self.dense3 = nnx.Linear(hidden, CLASSES, rngs=rngs)

    @classmethod
    def cifar10(cls, *, rngs: nnx.Rngs) -> "PaperNet":
        """The wider net, for 32 × 32 colour images.

        Args:
            rngs: For the initial weights.

        Returns:
            The net, untrained.

        Example:
            >>> from flax import nnx
            >>> cw.zoo.PaperNet.cifar10(rngs=nnx.Rngs(0)).conv1.kernel.shape
            (3, 3, 3, 64)
        """
        return cls(32, 3, 64, 256, rngs=rngs)

    def __call__(self, x: jax.Array, dropout_key: jax.Array | None = None) -> jax.Array:
        """Classify a batch.

        Args:
            x: NHWC images in [0, 1].
            dropout_key: Dropout is applied only when this key is given.

        Returns:
            Ten logits for each image.

        Example:
            >>> x, labels = cw.zoo.digits(2)
            >>> cw.zoo.load("mnist")(x).shape
            (2, 10)
        """
        x = x - 0.5
        for first, second in ((self.conv1, self.conv2), (self.conv3, self.conv4)):
            x = nnx.max_pool(nnx.relu(second(nnx.relu(first(x)))), (2, 2), (2, 2))
        x = nnx.relu(self.dense1(x.reshape(len(x), -1)))
        if dropout_key is not None:
            x = nnx.Dropout(0.5)(x, deterministic=False, rngs=dropout_key)
        return self.dense3(nnx.relu(self.dense2(x)))
