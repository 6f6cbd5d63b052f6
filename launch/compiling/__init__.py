"""Compiling the search for devices that are not here, and counting what the compiled program does."""
