"""Gives the same seeded operator actions to real Nomad and to corelet, and compares the results.

`jobs` and `actions` say what is done, and `side` does it to one agent. `view` reduces an agent's
answers to what an operator sees. `comparison` plays a seed, and `excuses` names the differences
that the manual lists.
"""
