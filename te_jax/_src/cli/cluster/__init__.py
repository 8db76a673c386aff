"""`python -m te_jax cluster`.

XLA may raise, abort or hang on a transport that cannot run. So the processes that the user starts
never touch a device: for each transport, each of them starts a worker and watches it. They share
what they saw through JAX's coordinator, which needs none of the collectives under test.
"""
