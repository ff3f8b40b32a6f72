# %% [markdown]
# # A WGAN critic with no gradient penalty
#
# A Wasserstein GAN needs a 1-Lipschitz critic. Weight clipping and gradient penalties only push
# towards that. These layers *are* 1-Lipschitz, so there is no penalty to weigh and no second
# derivative to take. The data is a ring of eight clusters.

# %% tags=["parameters"]
STEPS = 3000

# %%
import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

import deel_style_lip as lip

keras.utils.set_random_seed(0)
BATCH, NOISE = 256, 8


def real(count):
    angles = tf.cast(tf.random.uniform((count,), 0, 8, "int32"), "float32") * np.pi / 4
    centres = 2 * tf.stack([tf.cos(angles), tf.sin(angles)], axis=1)
    return centres + tf.random.normal((count, 2), stddev=0.1)


def fake(count):
    return generator(tf.random.normal((count, NOISE)))


hidden = [keras.layers.Dense(64, "relu") for _ in range(3)]
generator = keras.Sequential([keras.Input((NOISE,)), *hidden, keras.layers.Dense(2)])
hidden = [lip.layers.SpectralDense(64, activation=lip.layers.GroupSort2()) for _ in range(4)]
critic = lip.Sequential([keras.Input((2,)), *hidden, lip.layers.FrobeniusDense(1)])

# %% [markdown]
# ## Train
#
# The critic widens the gap between its means on real and fake points, and the generator closes it.
# It is a plain loop: the optimizer keeps the critic's weights orthogonal.

# %%
decay = keras.optimizers.schedules.CosineDecay
critic_optimizer = keras.optimizers.Adam(decay(1e-2, 3 * STEPS), beta_1=0.5, beta_2=0.9)
generator_optimizer = keras.optimizers.Adam(decay(1e-3, STEPS), beta_1=0.5, beta_2=0.9)


@tf.function
def step(model, optimizer, sign):
    with tf.GradientTape() as tape:
        scores = critic(tf.concat([real(BATCH), fake(BATCH)], axis=0), training=True)
        loss = sign * tf.reduce_mean(scores[:BATCH] - scores[BATCH:])
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


critic_optimizer.build(critic.trainable_weights)
generator_optimizer.build(generator.trainable_weights)
before = lip.transport.wasserstein(real(1000), fake(1000)).value
for _ in range(STEPS):
    for _ in range(3):
        step(critic, critic_optimizer, -1)
    step(generator, generator_optimizer, 1)

# %% [markdown]
# ## Check
#
# Two finite samples of one distribution are never at distance 0, so that is the figure to beat.

# %%
reals, fakes = real(1000).numpy(), fake(1000).numpy()
after = lip.transport.wasserstein(reals, fakes).value
floor = lip.transport.wasserstein(reals, real(1000)).value
print(f"Wasserstein distance: {before:.2f} before, {after:.2f} after, {floor:.2f} between reals")
print(f"The critic's Lipschitz bound: {lip.lipschitz_bound(critic).value:.5f}")

figure, axes = plt.subplots(figsize=(5, 5), layout="constrained")
axes.scatter(*reals.T, s=5, label="Real")
axes.scatter(*fakes.T, s=5, label="Generated")
axes.set(aspect="equal")
axes.legend(loc="center")
figure.savefig("wgan.png")
