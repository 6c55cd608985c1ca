"""Gives imported runs the `findings` and `hosts` that the program gives measured ones."""
