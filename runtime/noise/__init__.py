"""Measures who else uses a reserved cpu, and how long each task waits for one."""
