"""Sites that are the nodes of a Flower federation. Nothing here imports Flower.

The app in examples/flower carries the envelopes. Each has a "kind" and the run's "settings":

    hello    answered with the node's site number, its spaces and its protocol
    task     answered with the report, in the same bytes as between real sites
    final    brings the policy

Flower starts a process for each message, so a node remembers only what its folder holds.
"""

Envelope = dict[str, bytes | str | int]
