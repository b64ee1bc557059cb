"""Aids for testing drivers, and code that uses them."""

from corelet.drivers.testing._scripted import Script, ScriptedDriver, World

__all__ = ["Script", "ScriptedDriver", "World"]
