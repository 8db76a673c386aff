"""`python -m te_jax run`: runs an unchanged program on te_jax."""
