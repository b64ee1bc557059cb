"""corelet: a node agent that runs Nomad jobs on cores that are really reserved."""
