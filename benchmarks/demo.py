"""The demo's CPU time beside that of another checkout, each with no compiled programs.

python -m benchmarks.demo --other=checkout/
"""

import os

from absl import app, flags

from benchmarks.checkouts import HERE, run_on

OTHER = flags.DEFINE_string("other", None, "A checkout of another commit.", required=True)


def cpu_seconds(checkout):
    before = os.times()
    run_on(checkout, "-m", "coe_experiments.demo")
    after = os.times()
    return (
        after.children_user + after.children_system - before.children_user - before.children_system
    )


def main(_):
    ours, theirs = cpu_seconds(HERE), cpu_seconds(OTHER.value)
    print(f"{ours:.0f} CPU seconds against {theirs:.0f}: {ours / theirs:.2f}")


if __name__ == "__main__":
    app.run(main)
