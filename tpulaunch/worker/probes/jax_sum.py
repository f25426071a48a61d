"""Start JAX's runtime, and add up a one from every device."""

import jax

if __name__ == "__main__":
    ones = jax.numpy.ones(jax.local_device_count())
    total = int(jax.pmap(lambda one: jax.lax.psum(one, "devices"), "devices")(ones)[0])
    print(f"devices={jax.device_count()} sum={total}")
