"""The keeper's own side: one thread, the standard library, and relative imports only.

Everything is imported at the start, because an upgrade replaces these files under a running
keeper. Relative paths are below the keeper's directory, which is its working directory.

A child can import nothing, and from Python 3.15 on `ExitStack.enter_context` imports `inspect`. So
a stack here takes only callbacks.
"""
