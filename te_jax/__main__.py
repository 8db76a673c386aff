"""`python -m te_jax` checks this installation, and `python -m te_jax cluster` a whole cluster."""

import sys

from absl import app, logging

from te_jax._src.cli import check
from te_jax._src.cli.cluster import command

if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # JAX logs each platform that it does not find.
    if sys.argv[1:2] == ["cluster"]:
        app.run(command.main, flags_parser=command.parse_flags)
    else:
        app.run(check.main)
