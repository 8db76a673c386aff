"""`python -m te_jax` checks this installation. Its commands are `cluster` and `run`."""

import sys

from absl import app, logging

from te_jax._src.cli import check
from te_jax._src.cli.cluster import command as cluster
from te_jax._src.cli.run import command as run

if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # JAX logs each platform that it does not find.
    if sys.argv[1:2] == ["run"]:
        run.main(sys.argv[2:])
    elif sys.argv[1:2] == ["cluster"]:
        app.run(cluster.main, flags_parser=cluster.parse_flags)
    else:
        app.run(check.main)
