"""Image augmentation on the device. Each function takes images `[B, H, W, C]` and a key for each row."""

import jax
import jax.numpy as jnp


def flip(keys: jax.Array, images: jax.Array) -> jax.Array:
    """Mirrors half of the images, left to right."""
    is_flipped = jax.vmap(jax.random.bernoulli)(keys)
    return jnp.where(is_flipped[:, None, None, None], images[:, :, ::-1], images)


def crop(keys: jax.Array, images: jax.Array, padding: int) -> jax.Array:
    """Shifts each image by up to `padding` pixels each way, and fills with zeros."""

    def crop_image(key: jax.Array, image: jax.Array) -> jax.Array:
        top, left = jax.random.randint(key, (2,), 0, 2 * padding + 1)
        padded = jnp.pad(image, ((padding, padding), (padding, padding), (0, 0)))
        return jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)

    return jax.vmap(crop_image)(keys, images)


def mixup(keys: jax.Array, images: jax.Array, labels: jax.Array, alpha: float) -> tuple[jax.Array, jax.Array]:
    """Blends each row, and its soft label, with the row before it (Zhang et al. 2018, arXiv 1710.09412)."""
    weights = jax.vmap(lambda key: jax.random.beta(key, alpha, alpha))(keys)

    def blend(rows: jax.Array) -> jax.Array:
        weight = weights.reshape(-1, *[1] * (rows.ndim - 1))
        return weight * rows + (1 - weight) * jnp.roll(rows, 1, axis=0)

    return blend(images), blend(labels)
