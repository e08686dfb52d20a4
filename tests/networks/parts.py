"""Encoders and optimisers as users write them. None of this knows about the package."""

import flax.linen as nn
import optax


class Regularised(nn.Module):
    width: int = 6

    @nn.compact
    def __call__(self, features, train: bool):
        features = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(self.width)(features))
        return nn.Dropout(0.2, deterministic=not train)(nn.gelu(features))


class WantsABatch(nn.Module):
    @nn.compact
    def __call__(self, features):
        return nn.Dense(4)(features[:, :2].reshape(features.shape[0], -1))


with_a_lambda = nn.Sequential([nn.Dense(5), lambda features: features**2])


def warmed_up(rate):
    schedule = optax.warmup_cosine_decay_schedule(0, rate, warmup_steps=2, decay_steps=10, end_value=1e-4)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
