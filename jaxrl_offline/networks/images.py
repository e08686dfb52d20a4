"""The shipped convolutional encoder, and the way in which any encoder is given an observation's images."""

import math

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_offline.networks.convolution import fast_convolutions

NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
SMALL_LAYERS = ((16, 3, 2), (32, 3, 2))
MIN_NATURE_SIDE = 48


class CNN(nn.Module):
    """The CNN turns an image into a vector, by convolutions with ReLU and one dense layer with LayerNorm and tanh.

    It is the encoder of every neural learner on a log with images, unless you name another.

    Attributes:
        layers: The channels, kernel size and stride of each convolution. By default they are those of DQN (Mnih et
            al., 2015), or two small ones if a side of the image is under 48 pixels.
        features: The length of the vector. A longer one drowns the columns beside it, which then take longer to learn.
    """

    layers: tuple[tuple[int, int, int], ...] | None = None
    features: int = 50

    @nn.compact
    def __call__(self, image: Float[Array, "*batch height width channels"]) -> Float[Array, "*batch features"]:
        """Encode an image whose pixels lie in [0, 1]."""
        usual = NATURE_LAYERS if min(image.shape[-3:-1]) >= MIN_NATURE_SIDE else SMALL_LAYERS
        maps = image
        for channels, kernel, stride in usual if self.layers is None else self.layers:
            maps = nn.relu(nn.Conv(channels, (kernel, kernel), stride)(maps))
        flat = maps.reshape(*image.shape[:-3], math.prod(maps.shape[-3:]))
        # LayerNorm gives the vector the size of the standardised columns beside it, however dark the frames are.
        return nn.tanh(nn.LayerNorm()(nn.Dense(self.features)(flat)))


class ImagesAndColumns(nn.Module):
    """This module encodes each image of an observation by its own copy of an encoder, and joins the columns to that.

    Its input is what `Scaling.standardize` gives: the columns' features, and then each image's pixels.
    """

    encoder: nn.Module
    shapes: tuple[tuple[int, ...], ...]
    """Each image's height, width and channels."""

    @nn.compact
    def __call__(self, features: Float[Array, "*batch features"]) -> Float[Array, "*batch width"]:
        start = features.shape[-1] - sum(map(math.prod, self.shapes))
        joined = [features[..., :start]]
        for number, shape in enumerate(self.shapes):
            image = features[..., start : (start := start + math.prod(shape))].reshape(*features.shape[:-1], *shape)
            with fast_convolutions():
                joined.append(self.encoder.copy(parent=self, name=f"image_{number}")(image))
        return jnp.concatenate(joined, axis=-1)
