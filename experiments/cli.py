"""Dispatches `coe COMMAND` to the absl script of that name."""

import runpy
import sys

from .launching.interrupts import exit_on_interrupt

COMMANDS = {
    "demo": "try the audit and both methods on photos that ship with scikit-image",
    "audit": "find what a model should not be relying on, and prove it on pixels",
    "ask": "test your own suspicion: a phrase, example photos or an edit",
    "repair": "mend the last layer, against a finding or from a few new photos",
    "extract": "cache a classifier's features and an encoder's embeddings",
    "fit": "rewrite the last layer over named concepts (CBM-zero)",
    "atlas": "name a model's channels and measure their polysemanticity",
    "explain": "explain the prediction for an image or a folder",
    "concepts": "make a concept bank",
    "evaluate": "run one of the papers' experiments on your own model",
    "reproduce": "rerun a paper's tables and figures, beside its own",
    "export": "pack the pages, and nothing else, into a zip file to send",
    "cache": "see what the cache holds, and prune it",
}


def main() -> None:
    """Runs the command that the first argument names, or lists the commands."""
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("--help", "-h", "help"):
        print("usage: coe COMMAND [--help | flags]\n")
        print("\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items()))
    elif command in COMMANDS:
        sys.argv[1:] = arguments
        with exit_on_interrupt():
            runpy.run_module(f"{__package__}.{command}", run_name="__main__", alter_sys=True)
    else:
        sys.exit(f"error: coe has no command {command!r}; choose from {', '.join(COMMANDS)}.")
