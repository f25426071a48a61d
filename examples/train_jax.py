"""Data-parallel JAX: a small network learns to tell two spirals apart."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--batch-size", type=int, default=256)
parser.add_argument("--save", help="write the weights to this .npz file")
args = parser.parse_args()

mesh = Mesh(np.array(jax.devices()), "data")
split, replicated = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())
rng = np.random.default_rng(0)


def place(array, sharding):
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def spirals(count):
    labels, radius = rng.integers(0, 2, count), rng.uniform(0.2, 2, count)
    angle = 3 * radius + np.pi * labels
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    return place(points.astype("float32"), split), place(labels.astype("float32"), split)


def loss_and_accuracy(weights, points, labels):
    hidden = jnp.tanh(points @ weights["w1"] + weights["b1"])
    logits = jnp.tanh(hidden @ weights["w2"]) @ weights["w3"]
    return jnp.mean(jax.nn.softplus(logits) - labels * logits), jnp.mean((logits > 0) == labels)


@jax.jit
def train_step(weights, points, labels):
    metrics, gradients = jax.value_and_grad(loss_and_accuracy, has_aux=True)(
        weights, points, labels
    )
    return jax.tree.map(lambda w, g: w - 0.2 * g, weights, gradients), metrics


layers = {"w1": ((2, 64), 1), "b1": (64, 1), "w2": ((64, 64), 0.12), "w3": (64, 0.12)}
weights = {
    name: place(rng.normal(0, scale, shape).astype("float32"), replicated)
    for name, (shape, scale) in layers.items()
}
print(f"training on {jax.device_count()} {jax.default_backend()} devices")
for step in range(1, args.steps + 1):
    weights, metrics = train_step(weights, *spirals(args.batch_size))
    loss, accuracy = map(float, metrics)
    if step % 100 == 0 or step == args.steps:
        print(f"step {step}: loss {loss:.4f}, accuracy {accuracy:.2f}")

if args.save and jax.process_index() == 0:
    np.savez(args.save, **weights)
